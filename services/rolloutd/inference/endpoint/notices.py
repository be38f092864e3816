"""Tells the user what a task's agent does at the endpoint that they may not expect."""

import logging
from collections.abc import Mapping
from typing import Any

from rolloutd.config.task import Task
from rolloutd.inference import metrics
from rolloutd.inference.endpoint.causes import Cause

log = logging.getLogger(__name__)


class Notices:
    """An agent does the same in every rollout, so each kind is logged once, and always counted."""

    def __init__(self, task: Task) -> None:
        self._task_name = task.name
        self._sampling = task.sampling.model_dump()
        self._logged: set[str] = set()

    def of_ignored(self, parameters: Mapping[str, Any]) -> None:
        """A parameter that agrees with the task's sampling needs no notice."""
        for name, value in parameters.items():
            if value != self._sampling.get(name):
                metrics.IGNORED_PARAMETERS.labels(self._task_name, name).inc()
                self._log_once(name, f"the parameter '{name}' ({value!r:.80}) is not honoured")

    def of_new_sequence(self, cause: Cause) -> None:
        self._log_once(cause.name, f"a request began a new sequence ({cause.name}): {cause.detail}")

    def _log_once(self, kind: str, text: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            log.warning("task %s: %s. More of this kind are not logged.", self._task_name, text)
