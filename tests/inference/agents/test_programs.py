"""The `program` agent: what a program gets, and what it costs when it misbehaves."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest

import rolloutd
from rolloutd.config.fingerprint import fingerprint
from rolloutd.inference.agents import slots
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.rollouts import gate
from rolloutd.inference.service import load_agents
from rolloutd.v1.buffer_pb2 import ProduceBatchRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import rollouts_of, task
from tests.support.endpoint import parrot, program, sampled_texts
from tests.support.loop import until

JUDGE = """
import os, time

def reads_the_folder(context):
    while not os.path.exists(context.options.get("go", ".")):
        time.sleep(0.01)
    with open(os.path.join(os.path.dirname(__file__), "folders"), "a") as folders:
        print(context.workdir, file=folders)
    return {"reward": float((context.workdir / "answer").read_text())}

def reads_all_folders(context):
    return [float((folder / "answer").read_text()) for folder in context.workdirs]

def gives_a_column(context):
    (sequence,) = context.rollout.sequences
    return {"reward": 1, "columns": {"mine": [0.5] * len(sequence.response_ids)}}

def keeps_late(context):
    open(context.options["go"] + ".awaited", "w").close()
    while not os.path.exists(context.options["go"]):
        time.sleep(0.01)
    return True
"""
LEAVES_A_CHILD = """
    subprocess.Popen([HERE / "solve.py", "600"], executable="sleep", start_new_session=True)
    with contextlib.suppress(OSError):  # In a sandbox, its folder is none of the node's.
        (HERE / "workdir").write_text(os.getcwd())
"""
FAULTS = [
    ("chat(say('A')); sys.exit('Oh dear')", r"exited with status 1\. .*Its stderr ends: Oh dear"),
    ("pass", "the program got no turn from the endpoint"),
    ("chat('x' * 40_000)", "got no turn, as the model's context is full"),
    ("chat(say('A')); Path(os.environ['ROLLOUT_RESULT']).write_text('[')", "cannot be read"),
    ("while True: print('x' * 99); print('y' * 99, file=sys.stderr)", "within 1 s.*: y+\ny"),
]
UNCONFINED = {"sandbox": False}


def start(cluster, body, *arguments, spec=None, options=None, **settings):
    agent = program(cluster.folder, body, *arguments, **options or {})
    spec = {"group_size": 1, "agent": agent, "sampling": {"max_tokens": 100}} | (spec or {})
    cluster.start(task(**spec), **settings)
    parrot(cluster.simulator)


def one_rollout(cluster):
    cluster.check_tokens(batch := cluster.batch(1, size=1))
    return batch.groups[0].rollouts[0]


def until_all_is_gone(cluster):
    """The program and its child both have the script among their words."""
    script = str(cluster.folder / "solve.py")
    until(
        lambda: all(
            script not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
        )
    )


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("give_label", [False, True])
def test_a_program_gets_its_row_as_data_and_no_secret(cluster, monkeypatch, give_label, sandbox):
    monkeypatch.setenv("HF_TOKEN", "secret")
    prompt = "$(touch hacked); `id` {config_dir} 'a\"\n--help"
    body = """
    chat(say("Hello"))
    given = json.loads(Path(os.environ["ROLLOUT_INPUT"]).read_text())
    record(reward=1, arguments=sys.argv[1:], given=given, env=dict(os.environ), files=os.listdir())
    """
    row = {"prompt": prompt, "answer": "7", "level": 2, "tests": "assert"}
    spec = {"rows": [row], "judge": "agent", "sandbox": sandbox}
    options = {"give_label": give_label, "env": {"MODE": 3}}
    start(cluster, body, "{prompt}", "--in={config_dir}", spec=spec, options=options)

    rollout = one_rollout(cluster)

    seen = rollout.metadata
    assert (rollout.reward, rollout.answer, seen["files"]) == (1, "Hello", [])
    assert seen["arguments"] == [prompt, f"--in={cluster.folder}"]
    assert seen["given"] == {
        "messages": [{"role": "user", "content": prompt}],
        "metadata": {"level": 2} | ({"tests": "assert"} if give_label else {}),
        "data_source": seen["given"]["data_source"],
        "session_id": rollout.session_id,
    } | ({"label": "7"} if give_label else {})
    assert (seen["env"]["MODE"], "secret" in seen["env"].values()) == ("3", False)
    assert f"{seen['env']['ANTHROPIC_BASE_URL']}/v1" == seen["env"]["OPENAI_BASE_URL"]


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["sync", "async", "continuous"])
def test_programs_are_trained_on_under_each_strategy_and_judged_in_their_folders(cluster, strategy):
    (cluster.folder / "judge.py").write_text(JUDGE)
    body = """
    first = chat(say("One 7"))
    chat(say("One 7"), first, say("Two"))
    chat(say("Three"))
    Path("answer").write_text("0.5")
    """
    spec = {"judge": "judge:reads_the_folder", "group_size": 2, "return_routed_experts": True}
    simulator = {"expert_layers": 2}
    start(cluster, body, spec=spec, strategy=strategy, max_buffered_batches=1, simulator=simulator)

    batches = [cluster.step(step, size=1) for step in (1, 2, 3)]

    for rollout in (rollout for batch in batches for rollout in rollouts_of(batch)):
        assert (sampled_texts(cluster, rollout), rollout.reward) == (["One 7Two", "Three"], 0.5)
        for one in rollout.sequences:
            assert len(one.routed_experts) == len(one.prompt_ids) + len(one.response_ids) - 1
    judged = (cluster.folder / "folders").read_text().split()[:6]
    until(lambda: not any(Path(folder).exists() for folder in judged))
    assert len(batches[-1].padded().input_ids) == 4


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("sandbox", "body", "words"),
    [
        *((sandbox, *fault) for fault in FAULTS for sandbox in (True, False)),
        # In a sandbox, these count as the model's doing.
        (False, "chat(say('A')); os.kill(os.getpid(), 9)", r"status 137 \(SIGKILL\)"),
        (False, "chat(say('A')); os.mkfifo(os.environ['ROLLOUT_RESULT'])", "must be a file"),
    ],
)
def test_a_program_that_misbehaves_fails_with_the_reason_and_leaves_nothing(
    cluster, sandbox, body, words
):
    options = {"timeout_s": 1 if "while" in body else 30}
    spec = {"sandbox": sandbox, "judge": "agent"}
    start(cluster, f"{LEAVES_A_CHILD}    {body}", spec=spec, options=options, max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match=words) as raised:
        cluster.batch(1, size=1)

    assert len(str(raised.value)) < 3000
    until_all_is_gone(cluster)
    if not sandbox:
        until(lambda: not Path((cluster.folder / "workdir").read_text()).exists())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("while True: chat(say('Word'))", {"max_turns": 2}, "max_turns"),
        ("while True: chat(say('Word' * 9))", {}, "length"),
        ("chat(say('Word')); chat('x' * 40_000)", {}, "context_limit"),
        ("chat(say('Word')); sys.exit(1)", {"on_failure": "judge"}, "stop"),
    ],
)
def test_a_crash_at_a_limit_is_still_judged_and_any_crash_can_be(cluster, body, options, reason):
    judge = {"name": "agent", "options": {"unfinished_reward": -1}}
    start(cluster, body, spec={"judge": judge}, options=options)

    rollout = one_rollout(cluster)

    assert (rollout.finish_reason, rollout.reward) == (reason, -1)
    assert rollout.metadata["error"].startswith("the program exited with status 1")


def test_a_failing_engine_ends_the_program_with_the_engines_error(cluster):
    body = f"""{LEAVES_A_CHILD}
    with contextlib.suppress(OSError):
        chat(say("A"))
    time.sleep(600)
    """
    spec = {"return_routed_experts": True}
    start(cluster, body, spec=spec, max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match="routed experts"):
        cluster.batch(1, size=1)

    until_all_is_gone(cluster)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-program"], "there is no program 'no-such-program'"),
        (["sh", "{config_dir}/slove.sh"], "there is no script '.*/slove.sh'"),
        (["sh", "-c", "solve {prompt}"], "would be run as code"),
        (["{prompt}"], "would be run as code"),
        ("python solve.py", "command"),
    ],
)
def test_a_command_that_cannot_work_is_refused_at_the_start(cluster, command, words):
    cluster.configure(task(agent={"name": "program", "options": {"command": command}}))

    with pytest.raises(rolloutd.Error, match=words):
        load_agents(cluster.config(), cluster.model)


def test_a_stock_client_gets_a_programs_batch(cluster):
    start(cluster, "chat(say('One'))")

    with grpc.insecure_channel(cluster.address) as channel:
        request = ProduceBatchRequest(batch_size=1, train_step=1)
        messages = list(BufferServiceStub(channel).ProduceBatch(request, timeout=20))

    (group,) = [group for message in messages for group in message.groups.groups]
    assert all(rollout.sequences[0].response_ids for rollout in group.rollouts)


def test_a_change_to_the_programs_script_changes_the_tasks_fingerprint(cluster):
    def of(body):
        cluster.configure(task(agent=program(cluster.folder, body)))
        return fingerprint(cluster.config(), cluster.model)

    assert of("chat('One')") == of("chat('One')  # A comment.") != of("chat('Two')")


def test_max_programs_bounds_a_node_and_parked_programs_make_way(cluster, monkeypatch):
    monkeypatch.setattr(slots, "PATIENCE_S", 0.2)
    body = """
    lock = open(HERE / "lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    Path("answer").write_text("1")
    chat(say("One"))
    if sys.argv[1] == "slow":
        (HERE / "waits").touch()
        while not (HERE / "go").exists():
            time.sleep(0.01)
    """
    (cluster.folder / "judge.py").write_text(JUDGE)
    judge = {"name": "judge:reads_the_folder", "options": {"go": str(cluster.folder / "waits")}}
    spec = {"agent": program(cluster.folder, body, "{prompt}"), "judge": judge, "group_size": 1}
    spec |= UNCONFINED  # The programs share a lock.
    rows = [{"prompt": "quick"}, {"prompt": "slow"}]
    cluster.start(
        task(rows=rows, dataset={"epochs": 1}, **spec),
        eval_tasks=[task("test", rows=rows[:1] * 3, **spec)],
        inference={"max_programs": 1},
        strategy="async",
        over_sample_threshold=1,
    )
    parrot(cluster.simulator)
    cluster.batch(1, size=1)

    assert cluster.client.evaluate().metrics.rollouts == 3

    (cluster.folder / "go").touch()
    cluster.update(1)
    assert cluster.batch(2, size=1).groups[0].rollouts[0].answer == "One"
    assert len(cluster.simulator.requests) == 5, "the slow program's turn was replayed"


def test_the_clock_of_a_programs_timeout_stands_still_during_a_pause(monkeypatch):
    monkeypatch.setattr(gate, "time", time := SimpleNamespace(monotonic=lambda: time.now, now=0))
    own = gate.Gate(Interrupt(), lambda: None)
    own.resume("first", 0)
    readings = []

    for step in own.close, lambda: own.resume("second", 1), own.close:
        time.now += 10
        readings.append(own.clock())
        step()

    assert readings == [10, 10, 20]


@pytest.mark.slow
def test_a_killed_node_leaves_no_program_and_another_generates_no_finished_turn_again(cluster):
    body = f"""{LEAVES_A_CHILD}
    asked = [say("One 7") + os.getcwd()]
    asked += [chat(*asked), say("Two")]
    asked += [chat(*asked), say("Three")]
    chat(say("Aside"))
    (HERE / "waits").touch()
    while not (HERE / "go").exists():
        time.sleep(0.01)
    chat(*asked)
    """
    spec = task(group_size=1, agent=program(cluster.folder, body), **UNCONFINED)
    cluster.start(spec, workers=0, lease_s=2)
    config = cluster.write_config(inference={"urls": [parrot(cluster.add_simulator()).url]})
    waiting = cluster.batch_later(1, size=1)
    with subprocess.Popen([sys.executable, "-m", "rolloutd", "inference", config]) as node:
        try:
            until((cluster.folder / "waits").exists, timeout=90)
            until(lambda: "Aside" in json.dumps(stored_texts(cluster)))
        finally:
            node.kill()
    until_all_is_gone(cluster)

    (cluster.folder / "go").touch()
    cluster.start_inference(successor := parrot(cluster.add_simulator()))

    cluster.check_tokens(batch := waiting.result(60))
    assert sampled_texts(cluster, batch.groups[0].rollouts[0]) == ["One 7TwoThree", "Aside"]
    assert [
        cluster.model.decode(r["input_ids"]).count("assistant:") for r in successor.requests
    ] == [3]


def stored_texts(cluster):
    (group,) = cluster.client.get_groups([1])
    return sampled_texts(cluster, group.rollouts[0])


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_judge_of_the_whole_group_gets_every_folder(cluster, sandbox):
    (cluster.folder / "judge.py").write_text(JUDGE)
    body = """
    chat(say("One"))
    Path("answer").write_text(str(own := int.from_bytes(os.urandom(2))))
    record(own=own)
    """
    judge = {"name": "judge:reads_all_folders", "scope": "group"}
    start(cluster, body, spec={"judge": judge, "group_size": 2, "sandbox": sandbox})

    rollouts = rollouts_of(cluster.batch(1, size=1))

    assert [one.reward for one in rollouts] == [one.metadata["own"] for one in rollouts]


def test_a_python_agent_shares_its_folder_with_the_judge(cluster):
    (cluster.folder / "judge.py").write_text(JUDGE)
    (cluster.folder / "writer.py").write_text(
        "async def run(context):\n"
        "    await context.generate()\n"
        "    (context.workdir / 'answer').write_text('0.25')\n"
    )
    cluster.start(task(agent="writer:run", judge="judge:reads_the_folder"))

    assert one_rollout(cluster).reward == 0.25


@pytest.mark.parametrize("option", ["tool_timeout_s", "max_reply_tokens"])
def test_a_program_refuses_a_limit_that_would_do_nothing(cluster, option):
    cluster.configure(task(agent=program(cluster.folder, "pass", **{option: 5})))

    with pytest.raises(rolloutd.SetupError, match=f"runs its own tools, so it takes no {option}"):
        load_agents(cluster.config(), cluster.model)


def test_a_judged_rollout_that_moves_before_its_filter_is_judged_again(cluster):
    (cluster.folder / "judge.py").write_text(JUDGE)
    keeps = {"name": "judge:keeps_late", "options": {"go": str(cluster.folder / "go")}}
    start(cluster, "chat(say('One'))", spec={"judge": "judge:gives_a_column", "filter": keeps})
    waiting = cluster.batch_later(1, size=1)
    until((cluster.folder / "go.awaited").exists)

    cluster.services.pop().stop()
    assert cluster.records()[1]["rollouts"][0]["reward"] == 1
    (cluster.folder / "go").touch()
    cluster.start_inference(parrot(cluster.add_simulator()))

    (group,) = waiting.result(30).groups
    assert (group.group_id, set(group.rollouts[0].sequences[0].columns["mine"])) == (1, {0.5})


def test_a_rollout_that_moves_before_it_is_judged_gets_its_folder_back(cluster):
    (cluster.folder / "judge.py").write_text(JUDGE)
    judge = {"name": "judge:reads_the_folder", "options": {"go": str(cluster.folder / "go")}}
    body = """
    first = chat(say("0."))
    Path("answer").write_text(first + chat(say("0."), first, say("2")) + chat(say("5")))
    """
    start(cluster, body, spec={"judge": judge})
    waiting = cluster.batch_later(1, size=1)
    until(lambda: any(g["rollouts"][0].get("finished") for g in cluster.records().values()))

    cluster.services.pop().stop()
    (cluster.folder / "go").touch()
    cluster.start_inference(successor := parrot(cluster.add_simulator()))

    cluster.check_tokens(batch := waiting.result(30))
    rollout = batch.groups[0].rollouts[0]
    assert (rollout.reward, sampled_texts(cluster, rollout)) == (0.25, ["0.2", "5"])
    assert successor.requests == []
