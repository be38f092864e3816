"""A rollout's sandbox, through a whole cluster with scripted turns."""

import shutil
from pathlib import Path

import pytest

import rolloutd
from rolloutd.inference.service import load_agents
from rolloutd.sandbox.running import Sandboxes
from tests.inference.agents.test_agents import call, one_rollout, replies
from tests.support.cluster import outside_group, task
from tests.support.loop import until
from tests.support.processes import descendants

ROWS = [{"prompt": "Write the word to out.", "word": "it's {x}", "answer": "LABEL-77"}] * 20
SETUP = ["sh", "-c", 'printf %s "$1" > word', "sh", "{word}"]
SCRIPT = {"name": "script", "options": {"files": "hidden"}}


@pytest.fixture(autouse=True)
def _files(cluster):
    shutil.copy(Path(__file__).with_name("own_code.py"), cluster.folder)
    (cluster.folder / "hidden").mkdir()
    (cluster.folder / "hidden" / "test.sh").write_text("# TESTS-88\ncmp word out")


def sandboxed(agent="shell", judge=SCRIPT, **settings):
    fields = {"rows": ROWS, "group_size": 1, "sampling": {"max_tokens": 4000}}
    return task(agent=agent, judge=judge, **fields | {"sandbox": {"setup": SETUP}} | settings)


def bash(*commands):
    return [*([call("bash", command=command)] for command in commands), ["Done."]]


def inits():
    return descendants(lambda one: one.name() == "sandbox-init")


def held_in_turn(cluster, turns, number):
    """Starts a batch, and lets it run until the model is writing that turn, counted from 1."""
    simulator = cluster.simulator
    simulator.script(*turns)
    simulator.faults(hold_all_at=1)
    waiting = cluster.threads.submit(one_rollout, cluster)
    for turn in range(1, number + 1):
        until(lambda turn=turn: len(simulator.requests) == turn)
        simulator.until_held(1)
        if turn < number:
            cluster.loop.call(release, simulator.state.engine)
    return waiting


def release(engine):
    (sequence := engine.held.pop()).hold_at = None
    engine.add(sequence)


def test_the_shell_agents_work_is_scored_by_hidden_tests_and_its_sandbox_removed(cluster):
    buffer = cluster.start(sandboxed())
    cluster.simulator.script(*bash("cat word; echo oops >&2; exit 3", "cp word out"))
    rollout = one_rollout(cluster)
    assert '"bash"' in cluster.model.decode(cluster.simulator.requests[0]["input_ids"])
    assert "[Exit code 3]\nit's {x}oops" in replies(cluster, rollout)
    assert (rollout.reward, rollout.metadata["tool_calls"]) == (1, 2)
    buffer.start(fresh=True)
    cluster.simulator.script(["Done."])
    assert one_rollout(cluster).reward == 0
    until(lambda: not inits())


def test_fenced_commands_run_also_in_the_last_turn(cluster):
    options = {"commands": "fenced", "max_turns": 1}
    cluster.start(sandboxed({"name": "shell", "options": options}))
    cluster.simulator.script(["So:\n```bash\ncp word out\n```"])
    rollout = one_rollout(cluster)
    assert (rollout.reward, rollout.finish_reason) == (1, "max_turns")


def test_a_model_finds_no_test_label_or_service_even_in_a_folder_that_it_may_read(cluster):
    cluster.folder.chmod(0o755)
    (cluster.folder / "open.txt").write_text("OPEN-99")
    cluster.start(sandboxed(sandbox={"setup": SETUP, "read": ["."]}))
    ports = cluster.port, cluster.simulator.port, cluster.redis_url.rpartition(":")[2]
    look = f"grep -rshoE '(LABEL|TESTS|OPEN)-..|redis://' {cluster.folder} /tests /proc/*/environ"
    knock = "; ".join(f"echo 2>&- >/dev/tcp/127.0.0.1/{port} && echo REACHED" for port in ports)
    cluster.simulator.script(*bash(look, knock))
    seen = replies(cluster, rollout := one_rollout(cluster))
    assert "OPEN-99" in seen
    assert not [word for word in ("LABEL", "TESTS", "redis:", "REACHED") if word in seen]
    assert rollout.reward == 0


def test_an_episode_keeps_its_sandbox_through_a_weight_update(cluster):
    once = sandboxed(rows=ROWS[:1], dataset={"epochs": 1})
    buffer = cluster.start(once, strategy="continuous")
    begin = "sleep 600 & echo $RANDOM$RANDOM | tee mark"
    waiting = held_in_turn(cluster, bash(begin, "pgrep -c sleep; cat mark; cp word out"), 2)
    before = inits()
    buffer.put_groups([outside_group([1])])
    waiting.exception()  # That group fills the first batch.
    cluster.update(1)
    assert inits() == before
    cluster.simulator.faults()
    rollout = one_rollout(cluster, step=2)
    first, second = replies(cluster, rollout).split("tool: ")[1:]
    assert second.split()[:2] == ["1", first.split()[0]]
    assert (rollout.reward, set(rollout.response_model_steps)) == (1, {-1, 0, 1})


def test_another_node_rebuilds_the_sandbox_and_samples_no_turn_again(cluster):
    cluster.start(sandboxed())
    turns = bash("head -c 2 word > out", "tail -c +3 word >> out")
    waiting = held_in_turn(cluster, turns, 2)
    cluster.services.pop().stop()
    assert not inits()
    (successor := cluster.add_simulator()).script(*turns)
    cluster.start_inference(successor)
    assert waiting.result().reward == 1
    assert len(successor.requests) == 2


@pytest.mark.filterwarnings("ignore:.*replace one that failed")
def test_a_sandbox_that_cannot_be_rebuilt_as_it_was_is_no_score(cluster):
    (shown := cluster.folder / "shown").mkdir(mode=0o755)
    cluster.start(sandboxed(sandbox={"setup": SETUP, "read": ["shown"]}))
    waiting = held_in_turn(cluster, bash(f"test ! -e {shown}/late", "cp word out"), 2)
    (shown / "late").touch()
    cluster.services.pop().stop()
    cluster.simulator.faults()
    cluster.start_inference(cluster.simulator)
    assert "Exit code 1" in replies(cluster, waiting.result())
    assert cluster.batch(1, size=1).stats.replaced_rollouts == {"sandbox": 1}


@pytest.mark.parametrize("turn", [2, 3])
def test_a_sandbox_that_is_killed_from_outside_is_rebuilt_with_no_token_lost(cluster, turn):
    cluster.start(sandboxed())
    waiting = held_in_turn(cluster, bash("head -c 2 word > out", "tail -c +3 word >> out"), turn)
    (init,) = inits()
    init.kill()
    cluster.simulator.faults()
    assert waiting.result().reward == 1
    assert len(cluster.simulator.requests) == 3


def test_catching_the_loss_of_a_sandbox_changes_nothing(cluster):
    cluster.start(sandboxed("own_code:forgiving", "own_code:files", sandbox={}))
    waiting = held_in_turn(cluster, [["Hi."]], 1)
    inits()[0].kill()
    cluster.simulator.faults()
    assert waiting.result().metadata["judge"] == {"seen": "kept\n"}


def test_an_own_agents_steps_are_replayed_once_each(cluster):
    cluster.start(sandboxed("own_code:greeter", "own_code:files", sandbox={}))
    waiting = held_in_turn(cluster, [["Hi there."]], 1)
    cluster.services.pop().stop()
    cluster.simulator.faults()
    cluster.start_inference(cluster.simulator)
    log = "written async sync after "
    assert waiting.result().metadata == {"missing": "missing", "log": log, "judge": {"seen": log}}


def test_an_environment_and_a_judge_of_groups_share_each_rollouts_sandbox(cluster):
    agent = {"name": "multi_turn", "options": {"environment": "own_code:environment"}}
    cluster.start(sandboxed(agent, {"name": "own_code:all_files", "scope": "group"}, group_size=3))
    cluster.simulator.script(["Hi."])
    assert [one.reward for one in cluster.batch(1, size=1).groups[0].rollouts] == [4, 4, 4]


def test_a_judge_may_be_the_first_to_need_a_sandbox_with_no_settings(cluster):
    cluster.start(task(group_size=1, judge="own_code:run_the_answer"))
    cluster.simulator.script(["expr 40 + 2"])
    assert one_rollout(cluster).reward == 1


def test_a_command_that_never_ends_is_the_models_doing(cluster):
    options = {"tool_timeout_s": 0.3, "timeout_s": 0.5}
    cluster.start(sandboxed({"name": "shell", "options": options}))
    cluster.simulator.script(*bash("sleep 600", "cp word out; sleep 600", "rm out"))
    rollout = one_rollout(cluster)
    assert "[Killed after" in replies(cluster, rollout)
    assert (rollout.finish_reason, rollout.reward) == ("timeout", 1)


@pytest.mark.parametrize(
    ("setup", "error"),
    [
        (["sh", "-c", "echo no repo; exit 2"], "status 2: no repo"),
        (["echo", "{label}"], "private"),
    ],
)
def test_a_setup_that_fails_is_never_a_score(cluster, setup, error):
    cluster.start(sandboxed(rows=ROWS[:1], dataset={"epochs": 1}, sandbox={"setup": setup}))
    cluster.simulator.script(*bash("true"))
    with pytest.raises(rolloutd.DatasetExhausted):
        cluster.batch(1, size=1)
    assert error in str(cluster.api("GET", "groups/1"))


def test_a_row_chooses_its_tests_but_only_under_their_folder(cluster):
    (cluster.folder / "hidden" / "a").mkdir()
    (cluster.folder / "hidden" / "a" / "check.sh").write_text('test "$1" = LABEL-77')
    options = {"files": "hidden/{word}", "command": ["sh", "/tests/check.sh", "{label}"]}
    rows = [ROWS[0] | {"word": word} for word in ("..", "a")]
    cluster.start(sandboxed(judge={"name": "script", "options": options}, rows=rows))
    cluster.simulator.script(["Done."])
    (group,) = cluster.batch(1, size=1).groups
    assert (group.row, group.rollouts[0].reward) == (1, 1)


async def test_a_provider_that_shares_the_nodes_network_needs_a_token(cluster):
    harbor = {"provider": "harbor", "image": "any", "options": {"environment": "singularity"}}
    cluster.configure(sandboxed(sandbox=harbor))
    with pytest.raises(rolloutd.SetupError, match="Set ROLLOUTD_TOKEN"):
        await Sandboxes(cluster.config()).__aenter__()


def test_the_shell_agent_never_runs_unconfined(cluster):
    cluster.configure(sandboxed(sandbox=False))
    with pytest.raises(rolloutd.SetupError, match="only in a sandbox"):
        load_agents(cluster.config(), cluster.model)
