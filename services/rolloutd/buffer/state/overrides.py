"""Settings that were changed on the live run, and are stored with it."""

import logging
from typing import Any

from rolloutd.buffer.state.records import Override, RunRecord
from rolloutd.config import Config
from rolloutd.config.steering import Setting, steered, value_of
from rolloutd.errors import InvalidRequest

log = logging.getLogger(__name__)


def applied(config: Config, run: RunRecord) -> Config:
    """The file's config with the run's overrides. An edit of the file is newer, so it wins."""
    run.overrides = tuple(
        override
        for override in run.overrides
        if override.task_name in ("", *config.task_by_name)
        and value_of(config, (override.task_name, override.key)) == override.in_file
    )
    try:
        return steered(config, _settings(run)) if run.overrides else config
    except InvalidRequest as error:
        log.warning("the settings changed on the live run are undone, for the file's: %s", error)
        run.overrides = ()
        return config


def add(config: Config, run: RunRecord, settings: dict[Setting, Any]) -> None:
    run.overrides = tuple(
        Override(*setting, value=value, in_file=value_of(config, setting))
        for setting, value in (_settings(run) | settings).items()
    )


def _settings(run: RunRecord) -> dict[Setting, Any]:
    return {(override.task_name, override.key): override.value for override in run.overrides}
