"""The client's calls that wait for groups, and the status that says what for."""

import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import Message

from rolloutd.client import streams
from rolloutd.client.batch import Batch, warn_of_replacements
from rolloutd.client.connection import Connection
from rolloutd.client.progress import ProgressBar
from rolloutd.client.prompts import as_json
from rolloutd.client.reads import read_batch
from rolloutd.client.requests import build, listed, wire_shard
from rolloutd.core.results import Evaluation, RunStatus, from_wire
from rolloutd.errors import Conflict, DatasetExhausted, InvalidRequest, Timeout
from rolloutd.v1 import buffer_pb2 as pb


class ProducingCalls:
    """A part of `Client`."""

    _connection: Connection
    _progress: bool
    _knows_step: bool

    def produce_batch(
        self,
        *,
        train_step: int,
        batch_size: int | None = None,
        shard: tuple[int, int] | None = None,
        mini_batches: int = 1,
        prompts: Sequence[Any] | None = None,
        task_name: str | None = None,
        group_size: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Returns the batch of a training step. Asking again returns the same batch.

        Args:
            train_step: 1 for the first batch, then one more each time.
            batch_size: In groups. It may be left out with `prompts`.
            shard: `(rank, world)`: get only this rank's groups. Ranks may ask at once or late.
            mini_batches: With `shard`: balance the ranks for `batch.mini_batches` of this count.
                Every rank must give the same.
            prompts: Generate for exactly these, in order, with no filter. Each is text, a list of
                messages or of token ids, or a dict like a row of a dataset.
            task_name: With `prompts`: the task whose settings they get, if the run has several.
            group_size: With `prompts`: rollouts for each. None means the task's.
            chat_template_kwargs: With `prompts`: laid over those of a single-turn task.
            timeout: Seconds. A call that times out loses nothing.

        Raises:
            Conflict: The step skips one, is no longer kept, or was asked for with another size;
                the config has changed under held groups; or this client begins at step 1, and the
                run has been trained.
            WeightsNeeded: The step needs weights that nobody is loading.
            Stalled: A task was suspended, one of `prompts` failed, or nothing moved for
                `stall_timeout_s`.
            DatasetExhausted: Every dataset has ended, and no work is left.
        """
        rows = [] if prompts is None else listed(prompts, "prompts")
        if prompts is not None and not rows:
            raise InvalidRequest("prompts must be a list of at least one prompt")
        request = build(
            pb.ProduceBatchRequest,
            train_step=train_step,
            batch_size=batch_size,
            prompts_json=[as_json(row, "a prompt") for row in rows],
            task_name=task_name,
            group_size=group_size,
            chat_template_kwargs_json=(
                as_json(chat_template_kwargs, "chat_template_kwargs")
                if chat_template_kwargs
                else ""
            ),
            shard=None if shard is None else wire_shard(shard, mini_batches),
        )
        received = self._wait_for("ProduceBatch", request, f"step {train_step}", timeout)
        is_shard = request.shard.world > 1
        batch = streams.as_batch(received, rank=request.shard.rank if is_shard else None)
        warn_of_replacements(batch.stats)
        if batch.replayed and not self._knows_step:
            if train_step == 1:
                _check_untrained(self.status(timeout=timeout))
            if not is_shard:  # One rank takes a batch, so to the others it can be a replay.
                warnings.warn(
                    f"step {train_step} is a replay of a batch that was taken before this client "
                    "connected. To begin a new run, call start(fresh=True).",
                    stacklevel=2,
                )
        self._knows_step = True
        return batch

    def batches(
        self,
        batch_size: int,
        *,
        first_step: int = 1,
        last_step: int | None = None,
        shard: tuple[int, int] | None = None,
        mini_batches: int = 1,
        timeout: float | None = None,
    ) -> Iterator[Batch]:
        """Yields one step's batch at a time, through `last_step` or to the datasets' end.

        At their end, it warns if any prompt was never delivered.
        """
        for step in (
            itertools.count(first_step) if last_step is None else range(first_step, last_step + 1)
        ):
            try:
                batch = self.produce_batch(
                    train_step=step,
                    batch_size=batch_size,
                    shard=shard,
                    mini_batches=mini_batches,
                    timeout=timeout,
                )
            except DatasetExhausted as ended:
                if ended.undelivered_prompts:
                    warnings.warn(str(ended), stacklevel=2)
                return
            yield batch

    def evaluate(
        self,
        task_name: str | None = None,
        *,
        pass_reward: float | None = None,
        timeout: float | None = None,
    ) -> Evaluation:
        """Runs one of the config's `eval_tasks` on the current weights, ahead of other production.

        Weight updates wait for it. It changes neither the training groups nor their statistics.

        Args:
            task_name: None will do if the run has only one eval task.
            pass_reward: A rollout passes if its reward, before any length penalty, is this or more.
                None means the task's `pass_reward`.
            timeout: Seconds. A repeat under the same weights goes on from where this call stopped.
        """
        request = build(pb.EvaluateRequest, task_name=task_name, pass_reward=pass_reward)
        return streams.as_evaluation(self._wait_for("Evaluate", request, "evaluation", timeout))

    def status(self, *, timeout: float | None = None) -> RunStatus:
        """Describes the run, and says in words what the next batch waits for."""
        status: RunStatus = from_wire(self._connection.ask("GetStatus", timeout))
        return status

    def _wait_for(
        self, method: str, request: Message, label: str, timeout: float | None
    ) -> streams.Received:
        bar = ProgressBar(sys.stderr if self._progress else None, label)
        read = partial(streams.receive, on_progress=bar.show)
        try:
            if isinstance(request, pb.ProduceBatchRequest):
                return read_batch(self._connection, request, read, timeout)
            return self._connection.stream(method, request, read, timeout)
        except Timeout:
            raise Timeout(
                f"{label} is not done after {timeout} s; waiting for {bar.waiting_for}"
            ) from None
        finally:
            bar.clear()


def _check_untrained(run: RunStatus) -> None:
    """No rank of one trainer can have new weights before every rank has had batch 1."""
    if run.model_step:
        raise Conflict(
            f"this trainer begins at step 1, but the run '{run.run}' has been trained to step "
            f"{run.model_step}. From one rank, call start(fresh=True) to empty the run, or "
            "start(model_step=..., path=...) or resume(name, replace=True) to go on from a "
            "checkpoint."
        )
