"""The trainer's handle on a run."""

import itertools
import os
import secrets
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from google.protobuf.message import Message

from rolloutd.client import streams
from rolloutd.client.batch import Batch, warn_of_replacements
from rolloutd.client.connection import Connection
from rolloutd.client.progress import ProgressBar
from rolloutd.client.prompts import PromptCalls, as_json
from rolloutd.client.puts import put_groups
from rolloutd.client.queries import QueryCalls
from rolloutd.client.reads import read_batch
from rolloutd.client.requests import build, listed, wire_shard
from rolloutd.client.weights.updates import Updates, for_workers, warn_of_failures
from rolloutd.core.group import Group
from rolloutd.core.results import (
    Checkpoint,
    Evaluation,
    PutResult,
    RunStatus,
    WeightsResult,
    from_wire,
)
from rolloutd.errors import Conflict, DatasetExhausted, InvalidRequest, Timeout
from rolloutd.system.channels import Target, split_addresses
from rolloutd.v1 import buffer_pb2 as pb


class Client(PromptCalls, QueryCalls):
    """A connection to the buffer. Threads may share one; each process makes its own.

    Every method takes a `timeout` in seconds and raises `Timeout` past it, or `Unavailable` if the
    buffer could not be reached. With none, the buffer still ends a call that makes no progress.
    All errors derive from `rolloutd.Error`.

    Args:
        address: The buffer's gRPC address, as `host:port`. With standbys, all of their addresses,
            in a list or with commas between.
        token: The run's token. None means the variable `ROLLOUTD_TOKEN`, if that is set.
        tls: True to trust the system's certificates, or the path of a PEM file with those to trust.
        connect_timeout: Seconds for which a call retries if the buffer has never answered.
        reconnect_timeout: Seconds for which a call retries if it has, as through a restart.
        progress: Show a progress bar while a batch is made, if standard error is a terminal.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        token: str | None = None,
        *,
        tls: bool | str | os.PathLike[str] = False,
        connect_timeout: float = 60.0,
        reconnect_timeout: float = 600.0,
        progress: bool = True,
    ) -> None:
        token = os.environ.get("ROLLOUTD_TOKEN") if token is None else token
        target = Target(split_addresses(address), token, tls)
        self._connection = Connection(target, connect_timeout, reconnect_timeout)
        self._progress = progress
        self._knows_step = False
        self._updates = Updates(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. The run goes on."""
        self._connection.close()
        self._updates.close()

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

    def start(
        self,
        model_step: int = 0,
        path: str | os.PathLike[str] | None = None,
        fresh: bool = False,
        *,
        timeout: float | None = None,
    ) -> WeightsResult:
        """Says where the trainer stands, so that the next batch is `model_step + 1`.

        Loads the weights, requeues the prompts of later batches, and discards tokens from weights
        that the trainer no longer has. Call it from one rank. It warns if the run's history does
        not name all those prompts.

        Args:
            model_step: The number of training steps behind the trainer's weights.
            path: A Hugging Face checkpoint. None at step 0 means the config's `model`.
            fresh: Also empty the run and rewind its datasets.
            timeout: Seconds.

        Raises:
            WeightsRejected: No worker loaded the weights, so nothing changed.
        """
        request = build(
            pb.StartRequest, model_step=model_step, path=_path(path, "path"), fresh=fresh
        )
        response = self._connection.call("Start", request, timeout)
        self._knows_step = True
        if response.warning:
            warnings.warn(response.warning, stacklevel=2)
        return warn_of_failures(from_wire(response.weights))

    def update_weights(
        self,
        *,
        model_step: int,
        model: Any = None,
        path: str | os.PathLike[str] | None = None,
        tensors: Mapping[str, Any] | None = None,
        delta: bool = False,
        host: str | None = None,
        timeout: float | None = None,
    ) -> WeightsResult:
        """Loads new weights on every worker, and warns about any worker that failed to.

        Call it from one rank, or from every rank if `model` is sharded by FSDP2. Each call loads
        the weights anew, even with the same step and path.

        Args:
            model_step: The training step that made the weights.
            model: A transformers model as it is trained: plain, DDP, compiled, FSDP2 or peft. It
                is broadcast, or written to `path`, which must not hold weights that something else
                wrote. Workers must agree with its own logprobs.
            path: A Hugging Face checkpoint that the workers can read. Keep it unchanged for as long
                as `status().weights_paths` lists it.
            tensors: In place of both: whole torch tensors, named as in such a checkpoint. A
                broadcast goes over NCCL from a GPU, and otherwise over gloo.
            delta: Write only what has changed in `model` since this client's last update, for each
                node to fetch. `path` is then a folder or an `s3://` URL, the same at every step.
                The client keeps a copy of the model in memory, and deletes old updates.
            host: For a broadcast: this machine's address, as the workers reach it. None means
                the first of its addresses that they all reach.
            timeout: Seconds. The update goes on after a timeout.

        Raises:
            Conflict: The step is an earlier one, is ahead of the batches, or has another path.
            InvalidRequest: The weights hold NaN or infinity, or `path` holds another checkpoint.
            WeightsRejected: No worker loaded the weights. The message says why, and what serves.
        """
        build(pb.UpdateWeightsRequest, model_step=model_step)
        result = self._updates.update(model_step, path, tensors, model, host, timeout, delta)
        return warn_of_failures(result)

    def release_memory(self, *, timeout: float | None = None) -> None:
        """Interrupts generation, and returns once the workers have given up their GPU memory."""
        response = self._connection.call("ReleaseMemory", pb.ReleaseMemoryRequest(), timeout)
        for worker in response.ineffective_workers:
            warnings.warn(
                f"worker {worker} freed nothing; see inference.memory_saver", stacklevel=2
            )

    def restore_memory(
        self, parts: Sequence[str] | None = None, *, timeout: float | None = None
    ) -> None:
        """Returns once the workers have taken their GPU memory back.

        Args:
            parts: "weights", "kv_cache" or both, which is the default. Released weights are lost:
                unless an update comes first, the old ones are loaded again with the last part.
            timeout: Seconds.
        """
        request = build(pb.RestoreMemoryRequest, parts=[parts] if isinstance(parts, str) else parts)
        self._connection.call("RestoreMemory", request, timeout)

    def pause_produce(self, *, timeout: float | None = None) -> None:
        """Interrupts generation and stores it. Returns once the engines are idle."""
        request = pb.PauseProduceRequest()
        self._connection.call("PauseProduce", request, timeout)

    def continue_produce(
        self, *, model_step: int | None = None, timeout: float | None = None
    ) -> None:
        """Ends a pause.

        Args:
            model_step: The step of the weights that the trainer itself loaded into the engines
                during the pause. None if it loaded none.
            timeout: Seconds.
        """
        request = build(pb.ContinueProduceRequest, model_step=model_step)
        self._connection.call("ContinueProduce", request, timeout)

    def accept_changes(self, *, timeout: float | None = None) -> None:
        """Keeps what the run holds, after a restart with a changed dataset, agent or judge.

        Held groups are judged or generated again where the change calls for it.

        Raises:
            Conflict: The tokenizer has changed, so nothing can be kept.
        """
        self._connection.call("AcceptChanges", pb.AcceptChangesRequest(), timeout)

    def save(
        self, name: str, train_step: int | None = None, *, timeout: float | None = None
    ) -> Checkpoint:
        """Writes a checkpoint on the buffer's machine, while production goes on.

        Args:
            name: Letters, digits, "_", "." and "-". It replaces a checkpoint of the same name.
                Only a name that ends in a number is ever pruned.
            train_step: The last batch trained on. Later batches are saved too, and replay after
                a resume. None means the last batch taken.
            timeout: Seconds. The save goes on after a timeout.

        Raises:
            Conflict: The batches after `train_step` are no longer kept, or the weights are past it.
                Or `name` belongs to a set that `save_checkpoint` saved at another moment.
            CheckpointError: It could not be written. Older checkpoints are intact.
        """
        request = build(pb.SaveCheckpointRequest, name=name, train_step=train_step)
        saved: Checkpoint = from_wire(
            self._connection.call("SaveCheckpoint", request, timeout).checkpoint
        )
        return saved

    def resume(
        self,
        name: str,
        replace: bool = False,
        *,
        weights_path: str | os.PathLike[str] | None = None,
        weights_version: str | None = None,
        timeout: float | None = None,
    ) -> Checkpoint:
        """Rewinds the run to a checkpoint. The next batch is its `train_step + 1`.

        Call it from one rank. After any error but `Timeout` and `Unavailable`, nothing has changed.

        Args:
            name: As given to `save`.
            replace: Discard what the run holds. Without it, a run that holds anything is refused.
            weights_path: Where the weights of the checkpoint's `model_step` are now. None means
                where they were when it was saved.
            weights_version: As `save` returned it. It makes sure that no later save has taken the
                name. None means any.
            timeout: Seconds. The resume goes on after a timeout.

        Raises:
            NotFound: There is no such checkpoint.
            CheckpointError: It is damaged, or from a newer release.
            Conflict: The run is not empty, or has another tokenizer.
            WeightsRejected: Workers are up, and none loaded the weights.
        """
        request = build(
            pb.ResumeCheckpointRequest,
            name=name,
            replace=replace,
            weights_path=_path(weights_path, "weights_path"),
            weights_version=weights_version,
            request_id=secrets.token_hex(8),
        )
        resumed: Checkpoint = from_wire(
            self._connection.call("ResumeCheckpoint", request, timeout).checkpoint
        )
        self._knows_step = True
        return resumed

    def put_groups(
        self,
        groups: Iterable[Group],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> PutResult:
        """Adds groups that were made elsewhere. It waits while their task is at its cap.

        They pass the task's filter and staleness bound, and get new ids. They travel in requests
        of about 2 MiB, each added whole or not at all, and in order. So after an error, earlier
        groups may be in.

        Args:
            groups: See `Group` and `Rollout` for what each needs.
            request_id: Makes a repeat of this call, with the same groups, add none of them twice.
                The client's own retries are safe without it.
            timeout: Seconds, for each request.

        Raises:
            InvalidRequest: A group is malformed. The message names it.
            BufferFull: There was no room within `timeout`, or within `stall_timeout_s`.
        """
        build(pb.PutGroupsRequest, request_id=request_id)
        request_id = request_id or secrets.token_hex(8)
        result: PutResult = from_wire(put_groups(self._connection, groups, request_id, timeout))
        return result

    def status(self, *, timeout: float | None = None) -> RunStatus:
        """Describes the run, and says in words what the next batch waits for."""
        request = pb.GetStatusRequest()
        status: RunStatus = from_wire(self._connection.call("GetStatus", request, timeout))
        return status

    def _load_set(self, step: int, path: os.PathLike[str]) -> None:
        """For `rolloutd.training`: has the workers load a set, whatever they have of its step."""
        warn_of_failures(self._updates.replace(step, path))

    def _save_set(self, name: str, step: int, owner: str, needed: Iterable[str]) -> Checkpoint:
        """For `rolloutd.training`: saves the buffer's half of a set, perhaps under another name."""
        request = pb.SaveCheckpointRequest(name=name, train_step=step, owner=owner, needed=needed)
        saved: Checkpoint = from_wire(
            self._connection.call("SaveCheckpoint", request, None).checkpoint
        )
        return saved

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


def _path(path: str | os.PathLike[str] | None, name: str) -> str:
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRequest(f"{name} must be a path, not {path!r:.60}")
    return for_workers(path)


def _check_untrained(run: RunStatus) -> None:
    """No rank of one trainer can have new weights before every rank has had batch 1."""
    if run.model_step:
        raise Conflict(
            f"this trainer begins at step 1, but the run '{run.run}' has been trained to step "
            f"{run.model_step}. From one rank, call start(fresh=True) to empty the run, or "
            "start(model_step=..., path=...) or resume(name, replace=True) to go on from a "
            "checkpoint."
        )
