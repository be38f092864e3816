"""A pause or an update stops requests. Agents stay alive on their node, and go on."""

import pytest

from tests.inference.agents.test_agents import events, with_agent
from tests.support.loop import until

TURNS = ["One two three four"], ["Five"]
OWN = """
import asyncio
from pathlib import Path

HERE = Path(__file__).parent


def note(event):
    with (HERE / "events").open("a") as events:
        print(event, file=events)


class Sandbox:
    resumable = False

    async def run(self, context):
        self.row = context.group.row
        note(f"open {self.row}")
        await context.generate()
        await context.reply("More")
        await context.generate()

    def close(self):
        note(f"close {self.row}")


async def slow_tool():
    note("call 0")
    while not (HERE / "go").exists():
        await asyncio.sleep(0.01)
    return "done"


async def calls_a_slow_tool(context):
    await context.generate()
    await context.reply(await context.call(slow_tool))
    await context.generate()
"""


def start(cluster, services=1, agent="own:Sandbox", hold_at=2, **production):
    (cluster.folder / "own.py").write_text(OWN)
    cluster.start(with_agent(agent), workers=0, **production)
    for _ in range(services):
        simulator = cluster.add_simulator()
        simulator.script(*TURNS)
        simulator.faults(hold_all_at=hold_at)
        cluster.start_inference(simulator)
    cluster.until_ready(services)
    return cluster.client


def of_row_0(cluster):
    """What the agent of the first row has done."""
    exists = (cluster.folder / "events").exists()
    return [event[:-2] for event in (events(cluster) if exists else ()) if event.endswith(" 0")]


def until_row_0_is_held(cluster, tokens):
    """Gives its simulator. The requests of all other rows run to their ends meanwhile."""

    def holder():
        for simulator in cluster.simulators:
            simulator.release(*range(1, 200))
            for sequence in list(simulator.state.engine.held):
                text = cluster.model.decode(sequence.input_ids)
                written = text.partition("assistant:")[2]
                if text.startswith("user: What is 0 +") and len(written) + 2 == tokens:
                    return simulator
        return None

    return until(holder)


def deliver_another_row(cluster, step, tokens):
    call = cluster.batch_later(step, size=1)
    until_row_0_is_held(cluster, tokens)
    until(lambda: [s.release(*range(1, 200)) for s in cluster.simulators] and call.done())
    assert call.result().groups[0].row != 0


def deliver_row_0(cluster, step):
    for simulator in cluster.simulators:
        simulator.faults()
    while (batch := cluster.batch(step, size=1)).groups[0].row != 0:
        cluster.update(step)
        step += 1
    cluster.check_tokens(batch)
    return batch


@pytest.mark.sweep
@pytest.mark.parametrize("services", [1, 2])
@pytest.mark.parametrize("strategy", ["async", "continuous"])
def test_a_sandbox_lives_through_three_updates_and_is_exact(cluster, strategy, services):
    start(cluster, services, strategy=strategy, max_staleness=20, max_buffered_batches=2)

    for step in 1, 2, 3:
        deliver_another_row(cluster, step, tokens=2 * step)
        cluster.update(step)
    (group,) = deliver_row_0(cluster, 4).groups

    (rollout,) = group.rollouts
    assert of_row_0(cluster) == ["open", "close"]
    assert rollout.response_model_steps[:7].tolist() == [0, 0, 1, 1, 2, 2, 3]
    sampled = rollout.response_ids[rollout.response_mask == 1].tolist()
    assert sampled == [token for turn in cluster.simulator.turns for token in turn]
    assert group.attempts == 0


def test_a_parked_group_is_aborted_and_stored_and_the_engine_is_idle(cluster):
    buffer = start(cluster, strategy="async")

    deliver_another_row(cluster, 1, tokens=2)

    assert not cluster.simulator.state.engine.busy
    (summary,) = buffer.query({"group_id": 1}).groups
    assert (summary.status, summary.response_tokens) == ("aborted", 2)
    assert of_row_0(cluster) == ["open"]


def test_a_sandbox_outlives_a_restart_of_the_buffer_and_a_checkpoint(cluster):
    buffer = start(cluster, services=2, strategy="async", max_staleness=20)
    deliver_another_row(cluster, 1, tokens=2)
    buffer.save("parked")

    cluster.restart_buffer()
    cluster.until_ready(2)

    cluster.update(1)
    deliver_row_0(cluster, 2)
    assert of_row_0(cluster) == ["open", "close"]


def test_a_sandbox_that_is_too_stale_is_closed_before_anyone_asks_for_it(cluster):
    start(cluster, strategy="async", on_stale="expire", max_staleness=0)

    deliver_another_row(cluster, 1, tokens=2)

    until(lambda: of_row_0(cluster) == ["open", "close"])
    cluster.update(1)
    (rollout,) = deliver_row_0(cluster, 2).groups[0].rollouts
    assert of_row_0(cluster) == ["open", "close"] * 2
    assert rollout.response_model_steps[0] > 0


@pytest.mark.parametrize("how", ["delete", "start"])
def test_a_sandbox_whose_group_is_gone_is_closed(cluster, how):
    buffer = start(cluster, strategy="async")
    deliver_another_row(cluster, 1, tokens=2)

    if how == "delete":
        cluster.api("POST", "groups/delete", {"where": {"group_id": 1}, "confirm": True})
    else:
        buffer.start(fresh=True)

    until(lambda: of_row_0(cluster) == ["open", "close"])


def test_without_partial_rollouts_a_sandbox_starts_again_under_new_weights(cluster):
    start(cluster, strategy="async", enable_partial_rollout=False, max_staleness=20)
    deliver_another_row(cluster, 1, tokens=2)
    cluster.update(1)

    (rollout,) = deliver_row_0(cluster, 2).groups[0].rollouts

    assert sorted(of_row_0(cluster)) == ["close", "close", "open", "open"]
    assert rollout.response_model_steps[0] > 0


def test_a_sandbox_starts_again_when_its_node_has_left_and_its_tokens_are_counted(cluster):
    start(cluster)
    call = cluster.batch_later(1, size=1)
    until_row_0_is_held(cluster, tokens=2)

    cluster.services.pop().stop()
    assert of_row_0(cluster) == ["open", "close"]
    cluster.simulator.faults()
    cluster.start_inference(cluster.simulator)

    batch = call.result()
    (group,) = batch.groups
    cluster.check_tokens(batch)
    assert of_row_0(cluster) == ["open", "close"] * 2
    assert (group.attempts, batch.stats.discarded_tokens) == (1, 2)
    assert batch.stats.produced_tokens == len(group.rollouts[0].response_ids) + 2


def test_a_sandbox_waits_for_its_own_node_to_load_though_another_is_ready(cluster):
    start(cluster, services=2, strategy="continuous", max_staleness=20, max_buffered_batches=2)
    deliver_another_row(cluster, 1, tokens=2)
    home = until_row_0_is_held(cluster, tokens=2)
    home.faults(hang_updates=True, hold_all_at=2)

    update = cluster.threads.submit(cluster.update, 1)
    until(lambda: cluster.client.status().model_step == 1)
    until(lambda: cluster.client.query({"group_id": 1}).groups[0].status == "running")
    home.faults()
    update.result()

    deliver_row_0(cluster, 2)
    assert of_row_0(cluster) == ["open", "close"]


@pytest.mark.parametrize("finishes", ["during the pause", "after it"])
def test_a_tool_call_runs_on_through_a_pause_and_is_made_once(cluster, finishes):
    buffer = start(cluster, services=2, agent="own:calls_a_slow_tool", hold_at=None)
    call = cluster.batch_later(1, size=1)
    until(lambda: of_row_0(cluster))

    buffer.pause_produce()
    if finishes == "after it":
        buffer.continue_produce()
        cluster.until_counts(running=1)
    (cluster.folder / "go").touch()
    buffer.continue_produce()

    cluster.check_tokens(call.result())
    assert of_row_0(cluster) == ["call"]
