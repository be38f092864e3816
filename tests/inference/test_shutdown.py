"""A service that is told to stop does so, even in the instant that a connection fails."""

import asyncio

import pytest
import redis

from rolloutd.buffer import leadership
from rolloutd.buffer.store.keys import Keys
from rolloutd.inference import buffer_stream
from rolloutd.system.aio import run_together
from tests.support.loop import until


def stop_on_failure(monkeypatch, module):
    async def stop_once_ended(task):
        try:
            await asyncio.Future()
        finally:
            task.cancel()

    def run(*coroutines):
        return run_together(*coroutines, stop_once_ended(asyncio.current_task()))

    monkeypatch.setattr(module, "run_together", run)


def test_an_inference_service_stops_as_its_stream_breaks(cluster, proxy, monkeypatch):
    cluster.start(workers=0)
    stop_on_failure(monkeypatch, buffer_stream)
    cluster.start_inference(cluster.add_simulator(), address=proxy.address)
    cluster.until_ready(1)

    cluster.loop.call(proxy.cut)

    assert until(cluster.services[0].task.done)


def test_a_buffer_stops_as_it_loses_its_lease(cluster, monkeypatch):
    stop_on_failure(monkeypatch, leadership)
    cluster.start(workers=0, lease_s=1).status()

    with redis.Redis.from_url(cluster.redis_url) as store:
        store.set(Keys(cluster.run).owner, "another buffer")

    assert until(cluster.buffers[0].task.done)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_error_of_the_task_that_ended_first_is_the_one_raised(order):
    async def cause():
        raise PermissionError("the cause")

    async def consequence():
        try:
            await asyncio.Future()
        finally:
            raise RuntimeError("a consequence")

    with pytest.raises(PermissionError, match="the cause") as raised:
        await run_together(*[consequence(), cause()][::order])

    assert "a consequence" in raised.value.__notes__[0]
