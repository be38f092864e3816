"""Whatever an agent or a tool does, its lease ends, the cause is logged, and the service lives."""

import asyncio

import pytest

import rolloutd
from rolloutd.core import limits
from rolloutd.inference.jobs.job import Job
from tests.inference.agents.test_agents import call, events, one_rollout, replace_node, with_agent
from tests.plugins.test_judges import named
from tests.support.cluster import rows_of, task
from tests.support.loop import until
from tests.support.models import EOS

# It is added to the cluster's plugins.py, and uses what that defines.
FAULTS = '''
import contextlib


class Unprintable(Exception):
    def __str__(self):
        return self.missing


async def commit(mistake):
    match mistake:
        case "awaits a cancelled task":
            (sleeper := asyncio.create_task(asyncio.sleep(1000))).cancel()
            await sleeper
        case "cancels itself":
            asyncio.current_task().cancel()
        case "exits in a task":
            await asyncio.gather(commit("exit"))
        case "exits in a task group":
            async with asyncio.TaskGroup() as group:
                group.create_task(commit("exit"))
        case "KeyboardInterrupt":
            raise KeyboardInterrupt
        case "unprintable":
            raise Unprintable
        case _:
            raise MISTAKES[mistake]()


async def fails_on_row_0(context):
    await context.generate()
    if context.group.row == 0:
        await commit(context.options["mistake"])


async def on_the_loop(mistake: str) -> str:
    """Fails.

    Args:
        mistake: How.
    """
    await commit(mistake)


def in_a_thread(mistake: str) -> str:
    """Fails.

    Args:
        mistake: How.
    """
    raise StopIteration if mistake == "StopIteration" else MISTAKES[mistake]()


async def stubborn() -> str:
    """Ignores its cancellation."""
    note("waiting")
    while (HERE / "busy").exists():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.01)
    return "done"


async def talks_in_a_task_group(context):
    async def talk():
        while True:
            await context.generate()
            await context.reply("More")

    async with asyncio.TaskGroup() as group:
        group.create_task(talk())
        group.create_task(asyncio.sleep(1000))


async def retries(context):
    for _ in range(1000):
        with contextlib.suppress(Exception):
            return await context.generate()
    note("it kept the loop")


async def waits_while_busy(context):
    await context.generate()
    await stubborn()


async def hangs_on_row_0(context):
    await context.generate()
    if context.group.row == 0:
        await asyncio.Event().wait()


async def leaves_a_task(context):
    async def more():
        await asyncio.sleep(0.01)
        try:
            await context.reply("More")
            note("it went on")
        except BaseException:
            note("refused")

    await context.generate()
    context.left = asyncio.create_task(more())


class FailsToClose:
    async def run(self, context):
        await context.generate()

    def close(self):
        assert not (HERE / "busy").exists(), "the sandbox is stuck"
'''

CAUSES = {
    "Exception": "RuntimeError: misbehaving",
    "BaseException": "Fatal: misbehaving",
    "CancelledError": "CancelledError: misbehaving",
    "group": "Fatal: misbehaving",
    "exit": "SystemExit: misbehaving",
    "KeyboardInterrupt": "KeyboardInterrupt",
    "awaits a cancelled task": "CancelledError",
    "cancels itself": "it cancelled its own task",
    "exits in a task": "a task raised SystemExit: misbehaving",
    "exits in a task group": "a task raised SystemExit: misbehaving",
    "unprintable": "Unprintable: (it cannot be printed)",
}


@pytest.fixture(autouse=True)
def _faults(cluster):
    plugins = cluster.folder / "plugins.py"
    plugins.write_text(plugins.read_text() + FAULTS)


@pytest.fixture
def busy(cluster, monkeypatch):
    """While this file exists, the stubborn tool and agent wait."""
    monkeypatch.setattr(limits, "CLEAN_UP_S", 0)
    monkeypatch.setattr(limits, "UNWIND_S", 0.05)
    (flag := cluster.folder / "busy").touch()
    yield flag
    flag.unlink(missing_ok=True)


@pytest.mark.sweep
@pytest.mark.parametrize("mistake", CAUSES)
def test_an_agent_that_raises_fails_only_its_group(cluster, caplog, mistake):
    buffer = cluster.start(task(agent=named("plugins:fails_on_row_0", mistake=mistake)))

    assert sorted(rows_of(cluster.batch(1))) == [1, 2]
    assert CAUSES[mistake] in buffer.status().tasks["sums"].last_error
    lines = [line for line in caplog.text.splitlines() if CAUSES[mistake] in line]
    assert ["replaces a rollout" in line for line in lines] == [True, False]


def test_whatever_a_tool_raises_goes_back_to_the_model(cluster, caplog):
    in_threads = {m: CAUSES[m] for m in ("exit", "CancelledError", "BaseException", "group")}
    in_threads["StopIteration"] = "StopIteration"
    calls = [call("on_the_loop", mistake=mistake) for mistake in CAUSES]
    calls += [call("in_a_thread", mistake=mistake) for mistake in in_threads]
    tools = ["plugins:on_the_loop", "plugins:in_a_thread"]
    agent = named("tool", tools=tools, max_calls_per_turn=20)
    cluster.start(task(group_size=1, agent=agent, sampling={"max_tokens": 5000}))
    cluster.simulator.script(calls, ["Done"])

    rollout = one_rollout(cluster)

    replies = [message["content"] for message in rollout.messages if message["role"] == "tool"]
    for reply, cause in zip(replies, [*CAUSES.values(), *in_threads.values()], strict=True):
        assert (reply.startswith("Error: "), cause in reply) == (True, True), reply
    assert rollout.answer == "Done"
    assert caplog.text.count("a call of in_a_thread failed with Fatal") == 1
    assert "a call of on_the_loop failed with SystemExit: misbehaving" in caplog.text


def test_an_agent_may_run_out_of_turns_inside_a_task_group(cluster):
    cluster.start(with_agent("plugins:talks_in_a_task_group", max_turns=2))
    cluster.simulator.script(["Hi"])

    assert one_rollout(cluster).finish_reason == "max_turns"


@pytest.mark.parametrize("agent", ["plugins:talks_in_a_task_group", "plugins:retries"])
def test_an_interruption_passes_through_task_groups_and_retries(cluster, caplog, agent):
    cluster.start(with_agent(agent, max_turns=2))
    cluster.simulator.faults(hold_next_at=[2])
    waiting = cluster.threads.submit(one_rollout, cluster)
    cluster.simulator.until_held(1)

    replace_node(cluster)

    assert waiting.result().response_ids[-1] == EOS
    assert not (cluster.folder / "events").exists()
    assert "raised" not in caplog.text


def test_a_tool_that_ignores_its_cancellation_still_times_out(cluster, busy, caplog):
    cluster.start(with_agent("tool", tools=["plugins:stubborn"], tool_timeout_s=0.05))
    cluster.simulator.script([call("stubborn")], ["Done"])

    assert "did not finish within 0.05 s" in one_rollout(cluster).response
    assert "ignores its cancellation is left at" in caplog.text


@pytest.mark.parametrize(
    "agent",
    [named("plugins:waits_while_busy"), named("tool", tools=["plugins:stubborn"])],
    ids=["agent", "tool"],
)
def test_code_that_ignores_its_cancellation_holds_up_nothing(cluster, busy, caplog, agent):
    spec = task(group_size=1, agent=agent, sampling={"max_tokens": 1000})
    buffer = cluster.start(spec, inference={"abort_timeout_s": 3})
    cluster.simulator.script([call("stubborn")], ["Done"])
    waiting = cluster.threads.submit(one_rollout, cluster)
    until((cluster.folder / "events").exists)

    buffer.pause_produce()
    cluster.api("POST", "groups/delete", {"where": {}, "confirm": True})

    until(lambda: f"is left at {cluster.folder / 'plugins.py'}, line" in caplog.text)
    busy.unlink()
    buffer.continue_produce()
    assert waiting.result().finish_reason == "stop"


def test_an_agent_that_hangs_fails_with_the_line_at_which_it_waits(cluster):
    cluster.start(task(agent="plugins:hangs_on_row_0"), workers=0)
    cluster.settings["production"]["stall_timeout_s"] = 0.5  # The buffer keeps its longer one.
    cluster.start_inference(cluster.add_simulator())

    assert sorted(rows_of(cluster.batch(1))) == [1, 2]
    error = cluster.client.status().tasks["sums"].last_error
    assert "neither generated nor made a call for 0.5 s" in error
    assert "plugins.py, line" in error


def test_a_task_that_an_agent_leaves_behind_cannot_change_its_rollout(cluster):
    cluster.start(with_agent("plugins:leaves_a_task"))

    assert one_rollout(cluster).response_mask.all()
    assert until(lambda: (cluster.folder / "events").exists() and events(cluster)) == ["refused"]


def test_an_error_while_an_interrupted_agent_cleans_up_is_logged(cluster, caplog):
    (cluster.folder / "busy").touch()
    buffer = cluster.start(with_agent("plugins:FailsToClose"))
    cluster.simulator.faults(hold_next_at=[2])
    waiting = cluster.threads.submit(one_rollout, cluster)
    cluster.simulator.until_held(1)

    buffer.pause_produce()
    cluster.api("POST", "groups/delete", {"where": {}, "confirm": True})

    until(lambda: "being stopped raised AssertionError: the sandbox is stuck" in caplog.text)
    (cluster.folder / "busy").unlink()
    buffer.continue_produce()
    assert waiting.result().finish_reason == "stop"


def test_the_buffer_takes_back_a_recalled_group_that_is_never_returned(
    cluster, monkeypatch, caplog
):
    for name in "CLEAN_UP_S", "UNWIND_S", "REPORT_S":
        monkeypatch.setattr(limits, name, 0)
    buffer = cluster.start(inference={"abort_timeout_s": 0.5})
    with monkeypatch.context() as patch:
        patch.setattr(Job, "run", lambda _: asyncio.Event().wait())
        patch.setattr(Job, "recall", lambda _: None)
        waiting = cluster.batch_later(1)
        cluster.until_counts(running=2)

        buffer.pause_produce()

    assert "did not return group 1" in caplog.text
    buffer.continue_produce()
    assert sorted(rows_of(waiting.result())) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*replace one that failed")
def test_every_prompt_is_delivered_or_failed_under_an_agent_that_misbehaves_at_random(cluster):
    agent = named("plugins:misbehaves_at_random", rate=0.55)
    buffer = cluster.start(task(rows=60, agent=agent, dataset={"epochs": 1}), strategy="async")

    delivered = rows_of(cluster.batch(1, size=60))

    assert 0 < len(set(delivered)) == 60 - buffer.status().counts["failed"] < 60


def test_a_module_that_exits_as_it_is_loaded_is_named(cluster):
    (cluster.folder / "script.py").write_text("import sys\nsys.exit(2)")
    cluster.start(task(agent="script:run"), workers=0)
    service = cluster.start_inference(cluster.add_simulator())
    until(service.task.done)

    with pytest.raises(rolloutd.Error, match="cannot load 'script:run': SystemExit: 2"):
        cluster.services.pop().stop()
