"""What the routes of one simulated server share."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from rolloutd.model.files import ModelFiles
from rolloutd.simulator.engine import Engine, Sequence
from rolloutd.simulator.model import Model
from rolloutd.simulator.settings import Faults, Settings


class State:
    def __init__(self, settings: Settings, files: ModelFiles | None) -> None:
        self.settings = settings
        self.model = Model(settings, files)
        self.engine = Engine(settings, self.model)
        self.faults = Faults()
        # As SGLang has it.
        self.max_req_input_len = min(settings.context_length, settings.max_total_tokens) - 6
        self.open: dict[str, Sequence] = {}
        self.early_aborts: dict[str, float] = {}
        self.paused = False
        self.admitting = asyncio.Event()
        self.admitting.set()
        self.may_update = asyncio.Event()
        self.may_update.set()
        self.released: set[str] = set()
        self.sessions: dict[str, float] = {}  # When each one times out.
        self.process_groups: dict[str, Any] = {}
        self.update_checksum: int | None = None  # Set between the two ends of a broadcast.
        self.written_at = 0.0  # When the loaded folder was, which stands for what it holds.
        self.crashed = asyncio.Event()
        # A test sets this to a list, and gets each POST's path and body.
        self.journal: list[tuple[str, Any]] | None = None

    def abort_all(self) -> None:
        self.engine.advance()
        for sequence in [*self.engine.waiting, *self.engine.running]:
            self.engine.abort(sequence)

    def set_faults(self, faults: Faults) -> None:
        if self.faults.hold_all_at is not None and faults.hold_all_at is None:
            self.engine.release_held()
        self.engine.advance()
        self.faults, self.engine.slowdown = faults, faults.slowdown
        if faults.hang_updates:
            self.may_update.clear()
        else:
            self.may_update.set()


def json_response(content: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")
