"""The client for asyncio, and the iterators."""

import asyncio
import inspect

import pytest

import rolloutd
from tests.support.cluster import rows_of, task


def test_it_has_every_method_of_the_client():
    def public(cls):
        return {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"}

    assert public(rolloutd.AsyncClient) == public(rolloutd.Client)


async def test_it_iterates_to_the_end_of_the_dataset(cluster):
    cluster.start(task(rows=5, dataset={"epochs": 1}))
    rows = []

    async with rolloutd.AsyncClient(cluster.address) as buffer:
        async for batch in buffer.batches(2):
            rows.append(rows_of(batch))
            step = batch.train_step
            await buffer.update_weights(model_step=step, path=cluster.checkpoint(step))
        with pytest.raises(rolloutd.NotFound):
            await buffer.resume("absent")

    assert rows == [[0, 1], [2, 3], [4]]


async def test_a_cancelled_call_leaves_the_buffer_and_loses_nothing(cluster):
    cluster.start()
    cluster.simulator.faults(hold_all_at=1)

    async with rolloutd.AsyncClient(cluster.address) as buffer:
        call = asyncio.create_task(buffer.produce_batch(batch_size=3, train_step=1))
        await asyncio.to_thread(cluster.simulator.until_held, 6)
        call.cancel()
        await asyncio.wait([call])
        await buffer.pause_produce()  # A round trip, by which the buffer has seen the caller go.
        cluster.simulator.faults()
        await buffer.continue_produce()

        assert rows_of(await buffer.produce_batch(batch_size=2, train_step=1)) == [0, 1]
