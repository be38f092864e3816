"""What an update makes of claims that change from one tick to the next."""

import asyncio
from types import SimpleNamespace

from rolloutd.buffer.loop.mailbox import Mailbox
from rolloutd.buffer.loop.weight_sync import WeightSync
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import RunRecord, Weights
from rolloutd.config import Config
from rolloutd.v1.buffer_pb2 import WorkerStatus
from rolloutd.v1.worker_pb2 import WeightsCheck, WorkerClaim


async def test_a_sound_worker_that_is_briefly_in_doubt_still_carries_the_update():
    """It doubts itself when it is sent the logprobs of a spoiled worker that loaded first."""
    ledger = Ledger(Config(model="m", tasks=[{"name": "t"}]), RunRecord(Weights.new("r", 0, "")))
    fleet, mailbox, new = SimpleNamespace(workers=[]), Mailbox(), Weights.new("r", 1, "/new")
    sync, committed_in = WeightSync(ledger, fleet, mailbox, WeightsCheck()), []

    def claim(name, state):
        status = WorkerStatus(name=name, instance=name, state=state, weights_version=new.version)
        return WorkerClaim(status=status, disagrees=state == "failed")

    def commit():
        committed_in.append(fleet.workers[1].status.state)

    update = asyncio.create_task(sync.load(new, commit))
    for state in ["loading", "ready"] * 2 + ["ready"] * 2 + ["loading"] * 2:
        for _ in range(3):  # The call goes on to its next wait.
            await asyncio.sleep(0)
        fleet.workers = [claim("spoiled", "failed"), claim("sound", state)]
        await mailbox.run_commands()
        mailbox.send_answers()

    assert committed_in == ["ready"]
    assert update.result().confirmed_workers == ["sound"]
    assert list(update.result().failed_workers) == ["spoiled"]
