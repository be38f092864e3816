"""Saves and resumes a live run. All work on files happens in threads."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
from msgspec import structs

from rolloutd.buffer.checkpoints import copying, prompt_files, tables
from rolloutd.buffer.checkpoints import manifest as manifests
from rolloutd.buffer.checkpoints.folder import CheckpointFolder, check_name, check_owner
from rolloutd.buffer.checkpoints.manifest import Manifest
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.old_formats import convert_manifest, journals
from rolloutd.buffer.operations.exporter import Rewinding
from rolloutd.buffer.rules import config_drift, delivery, snapshots
from rolloutd.buffer.state.prompt_table import PromptTable
from rolloutd.buffer.state.records import Weights
from rolloutd.core import limits
from rolloutd.errors import CheckpointError, Conflict, LimitExceeded, NotFound, Unavailable, brief
from rolloutd.system.aio import SerialExecutor, finish_in_thread
from rolloutd.v1.buffer_pb2 import Checkpoint

log = logging.getLogger(__name__)

_SNAPSHOT_TIMEOUT_S = 120


class Checkpointer:
    """Saves a run to a folder, and rewinds it to one.

    - One save or resume runs at a time, and each to its end even if its caller leaves.
    - A save copies the records of one committed state, and holds their tokens in Redis until they
      are written. Production goes on meanwhile. The folder appears whole or not at all.
    - A resume verifies the files and stages their tokens beside the run's own, and then replaces
      the records in one commit. If it fails before that commit, the run is as it was.
    """

    def __init__(self, scheduler: Scheduler, rewinding: Rewinding) -> None:
        self._scheduler = scheduler
        self._rewinding = rewinding
        self._ledger = scheduler.ledger
        self._pieces, self._sweeper = scheduler.store.pieces, scheduler.sweeper
        config = scheduler.ledger.config
        self._folder = CheckpointFolder(config.checkpoint_folder, config.checkpoints.keep)
        self._serial = SerialExecutor()
        self._saving = ""  # The path of the weights of a checkpoint that is not yet listed.

    async def listing(self) -> list[Checkpoint]:
        found = await asyncio.to_thread(self._folder.listing)
        return [manifest.describe(path) for path, manifest in found]

    async def needed_weights(self) -> list[str]:
        """The paths that a worker may be told to load, now or after a resume."""
        paths = {self._ledger.run.weights.path, self._saving}
        return sorted(paths.union(saved.weights_path for saved in await self.listing()) - {""})

    async def save(
        self, name: str, train_step: int | None, owner: str = "", needed: Collection[str] = ()
    ) -> Checkpoint:
        check_name(name)
        check_owner(owner, name)
        return await self._serial.run(lambda: self._save(name, train_step, owner, needed))

    async def resume(
        self,
        name: str,
        *,
        replace: bool,
        weights_path: str,
        request_id: str,
        weights_version: str = "",
    ) -> Checkpoint:
        async def resume() -> Checkpoint:
            folder, manifest = await self._open(name)
            if weights_version not in ("", saved := manifest.run.weights.version):
                raise NotFound(
                    f"the checkpoint '{name}' of the weights {weights_version:.150} has been "
                    f"replaced by one of {saved}"
                )
            return await self._resume(folder, manifest, replace, weights_path, request_id)

        check_name(name)
        return await self._serial.run(resume)

    async def preview(self, name: str) -> Checkpoint:
        """Makes the checks of `resume` that need no change."""
        check_name(name)
        folder, manifest = await self._serial.run(lambda: self._open(name))
        return manifest.describe(folder)

    async def _save(
        self, name: str, train_step: int | None, owner: str, needed: Collection[str]
    ) -> Checkpoint:
        await self._scheduler.catch_up(self._ledger.running())
        with self._sweeper.holds.hold():
            now = self._scheduler.clock()
            snapshot = await self._scheduler.mailbox.until(
                lambda: snapshots.take_snapshot(self._ledger, train_step, now), _SNAPSHOT_TIMEOUT_S
            )
            if snapshot is None:
                raise Unavailable(f"the run did not come to rest within {_SNAPSHOT_TIMEOUT_S} s")
            self._saving = snapshot.run.weights.path
            try:
                moment = snapshot.train_step, snapshot.run.weights.version
                name, own = await asyncio.to_thread(self._folder.place, name, owner, needed, moment)
                saved = await self._write(
                    snapshot, name, own, needed if own == owner else None, now
                )
            except (OSError, pa.ArrowException) as error:
                raise CheckpointError(
                    f"cannot write the checkpoint '{name}' to {self._folder.root}: {brief(error)}"
                ) from error
            finally:
                self._saving = ""
        log.info("saved %s: train_step %d, %d groups", saved.path, saved.train_step, saved.groups)
        return saved

    async def _write(
        self,
        snapshot: snapshots.Snapshot,
        name: str,
        owner: str,
        needed: Collection[str] | None,
        now: float,
    ) -> Checkpoint:
        def publish() -> Checkpoint:
            writer.close()
            prompt_files.write_prompts(folder, snapshot.prompts)
            manifest = Manifest(
                created_at=snapshot.run.unix_time(now),
                number=self._folder.next_number(),
                owner=owner,
                train_step=snapshot.train_step,
                groups=len(snapshot.groups),
                files={path.name: manifests.measure(path) for path in sorted(folder.iterdir())},
                run=snapshot.run,
                batches=snapshot.batches,
                receipts=snapshot.receipts,
                history=history,
                evaluations=snapshot.evaluations,
                outcomes={name: table.outcomes for name, table in snapshot.prompts.items()},
            )
            manifests.write_manifest(folder, manifest)
            final = self._folder.publish(folder, name)
            if needed is not None:  # Only an owner knows which of its checkpoints may go.
                self._folder.prune(name, owner, needed)
            return manifest.describe(final)

        steps = range(1, snapshot.train_step + 1)[-self._ledger.config.production.history_steps :]
        history = await self._scheduler.store.reader.history(steps)
        with contextlib.ExitStack() as undo:
            folder = await asyncio.to_thread(self._folder.begin)
            try:
                writer = await finish_in_thread(tables.TableWriter, folder)
                undo.callback(writer.close)
                await copying.write_groups(
                    self._pieces, snapshot.groups, snapshot.run.next_step, writer
                )
                return await finish_in_thread(publish)
            finally:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _open(self, name: str) -> tuple[Path, Manifest]:
        try:
            folder = await asyncio.to_thread(self._folder.find, name)
        except OSError as error:
            raise CheckpointError(f"cannot read {self._folder.root}: {error.strerror}") from None
        manifest = await asyncio.to_thread(manifests.read_manifest, folder)
        stored = {name: task.fingerprint for name, task in manifest.run.tasks.items()}
        config_drift.check_tokenizer(self._ledger, stored, "the checkpoint's")
        if manifest.groups > (limit := limits.HELD_GROUPS + limits.FAILED_GROUPS):
            raise LimitExceeded(f"{manifest.groups} groups are over the limit of {limit}")
        await asyncio.to_thread(manifests.verify, folder, manifest)
        return folder, manifest

    async def _resume(
        self, folder: Path, manifest: Manifest, replace: bool, weights_path: str, request_id: str
    ) -> Checkpoint:
        ledger = self._ledger

        def check_empty() -> None:
            if not replace and (held := snapshots.progress_of(ledger)):
                raise Conflict(
                    f"the run holds {held}. To discard that, resume with "
                    "replace=True, or --replace on the command line."
                )

        def commit() -> Iterator[None]:
            check_empty()
            delivery.check_exported(ledger)
            self._scheduler.abort_all(f"the run was rewound to the checkpoint '{folder.name}'")
            return snapshots.restore(ledger, snapshot, staged, weights, request_id)

        async def rewind() -> None:
            async with self._rewinding():
                await self._scheduler.weight_sync.rewind(weights, commit)

        if not request_id or request_id != ledger.run.resumed_by:
            check_empty()
            saved = manifest.run.weights
            weights = Weights.new(ledger.config.run, saved.model_step, weights_path or saved.path)
            if not weights_path:  # The folder must still hold what it held at the save.
                weights = structs.replace(weights, digest=saved.digest, base_names=saved.base_names)
            await convert_manifest(manifest, self._scheduler.store, ledger)
            convert = partial(journals.convert, manifest.run, ledger.config)
            prompts = await asyncio.to_thread(_read_prompts, folder, manifest)
            async with contextlib.AsyncExitStack() as stack:
                staged = await stack.enter_async_context(self._scheduler.store.staging(prompts))
                keys = stack.enter_context(self._sweeper.staging.own_keys())
                records = await copying.stage_groups(self._pieces, folder, convert, keys)
                snapshot = snapshots.Snapshot(
                    manifest.train_step,
                    manifest.run,
                    manifest.batches,
                    records,
                    manifest.receipts,
                    manifest.evaluations,
                    prompts,
                    manifest.history or (),
                )
                await self._scheduler.weight_sync.serial.run(rewind)
            log.info("resumed from %s: train_step %d", folder, manifest.train_step)
        return manifest.describe(folder)


def _read_prompts(folder: Path, manifest: Manifest) -> dict[str, PromptTable]:
    if prompt_files.PROMPTS_FILE not in manifest.files:
        return {}
    try:
        return prompt_files.read_prompts(folder, manifest.outcomes)
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        raise manifests.damaged(folder, brief(error)) from error
