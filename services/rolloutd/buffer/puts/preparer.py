"""The part of a put that reads its tokens. It needs no lease, so any buffer process may do it."""

import asyncio
import hashlib
import secrets
from collections.abc import Sequence

import msgspec

from rolloutd.buffer.puts.checks import check_group
from rolloutd.buffer.puts.image_checks import check_images, has_images
from rolloutd.buffer.puts.transcripts import Transcriber, lacks_tokens
from rolloutd.buffer.puts.turns import add_messages, lacks_messages
from rolloutd.buffer.rules import puts
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.chat import TurnReader
from rolloutd.config import Config
from rolloutd.config.fingerprint import digest
from rolloutd.core import limits
from rolloutd.core.version import VERSION
from rolloutd.errors import InvalidRequest, LimitExceeded, Unavailable
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.pool import PluginError, PluginPool
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.rollout_pb2 import Group

_MAX_ID_LENGTH = 200
_SEAL_BYTES = 16


class Prepared(msgspec.Struct):
    request_id: str
    groups: list[GroupRecord]  # Without ids.
    ticket: str = ""  # Set if their pieces are in Redis already. See `Staging`.


class Preparer:
    def __init__(self, config: Config, model: ModelFiles, filters: PluginPool) -> None:
        self._model = model
        self.follow(config, filters)

    def follow(self, config: Config, filters: PluginPool) -> None:
        self._config, self._filters = config, filters
        self._readers: dict[str, TurnReader] = {}  # By task.
        self._transcribers: dict[str, Transcriber] = {}  # Likewise.
        tasks = [
            (
                t.name,
                t.filter,
                [file.text for file in config.own_code[t.name, "filter"]],
                t.return_routed_experts,
                t.dataset.chat_template_kwargs,
                t.dataset.tools,
            )
            for t in config.tasks
        ]
        self._rules = digest(VERSION, config.run, config.model, repr(tasks)).encode()

    async def prepare(
        self, request_id: str, groups: Sequence[Group], ticket: str = ""
    ) -> tuple[Prepared, puts.PiecesByKey]:
        config = self._config
        await self._check(request_id, groups)
        await self._check_images(groups)
        await self._add_messages(groups)
        verdicts = await self._filter(groups)
        if config is not self._config:
            raise Unavailable("the config was reloaded while the groups were checked")
        records, pieces = puts.as_records(groups, verdicts, ticket + secrets.token_hex(8))
        return Prepared(request_id, records, ticket), pieces

    async def stage(self, request: pb.StageGroupsRequest, store: Pieces) -> pb.StageGroupsResponse:
        if not (request.request_id and request.ticket.isalnum()):
            raise InvalidRequest("staging needs a request_id, and a ticket from PutGroups")
        prepared, pieces = await self.prepare(request.request_id, request.groups, request.ticket)
        try:
            await store.write(pieces, overdraw=False)
        except LimitExceeded as error:  # A plain put then waits for room.
            raise Unavailable(str(error)) from None
        encoded = msgspec.msgpack.encode(prepared)
        return pb.StageGroupsResponse(staged=self._seal(encoded) + encoded)

    def read_staged(self, staged: bytes) -> Prepared:
        seal, encoded = staged[:_SEAL_BYTES], staged[_SEAL_BYTES:]
        if seal != self._seal(encoded):
            raise Unavailable("these groups were not staged by a buffer with this config")
        return msgspec.msgpack.decode(encoded, type=Prepared)

    def _seal(self, encoded: bytes) -> bytes:
        """Covers what the groups were checked against, which may differ between buffers."""
        return hashlib.blake2b(self._rules + encoded, digest_size=_SEAL_BYTES).digest()

    async def _check(self, request_id: str, groups: Sequence[Group]) -> None:
        if len(request_id) > _MAX_ID_LENGTH:
            raise InvalidRequest(f"request_id has more than {_MAX_ID_LENGTH} characters")
        if len(groups) > limits.BATCH_SIZE:
            raise LimitExceeded(f"{len(groups)} groups are over the limit of {limits.BATCH_SIZE}")
        for place, group in enumerate(groups):
            try:
                if any(map(lacks_tokens, group.rollouts)):
                    await asyncio.to_thread(self._add_tokens, group)
                check_group(group, self._config, self._model)
            except ValueError as error:
                raise InvalidRequest(f"group {place}: {error}") from None

    def _add_tokens(self, group: Group) -> None:
        known, task = self._transcribers, self._config.find_task(group.task_name)
        if task.name not in known:
            known[task.name] = Transcriber(self._model, task.dataset)
        known[task.name].add_tokens(group)

    async def _check_images(self, groups: Sequence[Group]) -> None:
        for place, group in enumerate(groups):
            try:
                if has_images(group):
                    await asyncio.to_thread(check_images, group, self._model.vision)
            except ValueError as error:
                raise InvalidRequest(f"group {place}: {error}") from None

    async def _add_messages(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if not any(rollout.response for rollout in group.rollouts):
                continue
            if (name := group.task_name) not in self._readers:
                dataset = self._config.task_by_name[name].dataset
                reader = await asyncio.to_thread(TurnReader, self._model, dataset, dataset.tools)
                self._readers[name] = reader
            reader = self._readers[name]
            if any(lacks_messages(rollout, reader) for rollout in group.rollouts):
                await asyncio.to_thread(add_messages, group, reader)

    async def _filter(self, groups: Sequence[Group]) -> list[puts.Verdict]:
        tasks, kept = self._config.task_by_name, puts.Verdict(Status.COMPLETED)

        async def verdict(group: Group) -> puts.Verdict:
            name = group.task_name
            try:
                keeps = tasks[name].filter.is_none or await self._filters.keep(name, group)
            except PluginError as error:
                return puts.Verdict(Status.FAILED, str(error))
            return kept if keeps else puts.Verdict(Status.FILTERED)

        if all(tasks[group.task_name].filter.is_none for group in groups):
            return [kept] * len(groups)
        return await asyncio.gather(*map(verdict, groups))
