"""A program in its sandbox, whose model has a shell and looks for ways to cheat."""

import json
import os
import socket
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

import rolloutd
from rolloutd.inference.service import load_agents
from rolloutd.sandbox import running
from rolloutd.sandbox.bubblewrap import Bubblewrap
from rolloutd.sandbox.network import Network
from tests.inference.agents.test_programs import one_rollout, start
from tests.sandbox.test_rollouts import inits
from tests.support.cluster import free_port, rollouts_of, task
from tests.support.endpoint import parrot, program, sampled_texts
from tests.support.harbor import BASE, make_base_image
from tests.support.loop import until

# Each turn of the model's is a command, which the program runs as any shell agent would.
SHELL = """
def turn(command):
    ran = subprocess.run(chat(say(command)), shell=True, capture_output=True, text=True)
    return ran.stdout
"""
PLANT = """echo '{"reward": 1}' >$ROLLOUT_RESULT"""
SWAP = f"{PLANT}; mv /run /old; mkdir -p /run/rollout"
JUDGE = {"name": "agent", "options": {"unfinished_reward": -1}}


def play(cluster, body, *, spec=None, options=None, **settings):
    spec = {"judge": JUDGE, "sampling": {"max_tokens": 2000}} | (spec or {})
    start(cluster, SHELL + body, spec=spec, options=options, max_rejected_streak=1, **settings)


def test_a_model_finds_no_label_dataset_config_state_or_other_process(cluster, monkeypatch):
    monkeypatch.setenv("REWARD_KEY", "SECRET")
    for name in ".env", "notes.txt", "judge.py", ".rolloutd/log":
        (cluster.folder / name).parent.mkdir(exist_ok=True)
        (cluster.folder / name).write_text("SECRET")
    row = {"prompt": "Hi", "answer": "SECRET", "solution": "SECRET", "level": {"tests": "SECRET"}}
    body = f"""
files = turn("cat $ROLLOUT_INPUT; find {cluster.folder} -type f | xargs cat")
others = turn("cat /proc/*/environ /proc/*/cmdline /proc/{os.getpid()}/root/{cluster.folder}/.env")
record(reward=0, files=files, others=others, listed=sorted(os.listdir(HERE)))
"""
    play(cluster, body, spec={"rows": [row]}, options={"env": {"ALL": "{config_dir}"}})

    seen = one_rollout(cluster).metadata

    assert ('"Hi"' in seen["files"], "solve.py" in seen["others"]) == (True, True)
    assert seen["listed"] == ["program.py", "solve.py"]
    assert "SECRET" not in json.dumps(seen)
    assert "pytest\0" not in seen["others"]


def test_a_folder_that_is_read_shows_without_the_runs_own_files(cluster):
    cluster.folder.chmod(0o755)
    (cluster.folder / "notes.txt").write_text("Notes")
    body = 'record(reward=0, seen=turn(f"cd {HERE}; cat *.txt *.jsonl *.yaml; >a; ls a"))'
    play(cluster, body, spec={"sandbox": {"read": ["."]}})

    assert one_rollout(cluster).metadata["seen"] == "Notes"


def test_rollouts_that_run_at_once_share_no_file(cluster):
    body = """
turn("for place in . /tmp ~ /dev/shm /run/rollout; do mktemp $place/mine-XXXXXX; done")
record(reward=0, found=turn("find . /tmp /home /dev/shm /run -name 'mine-*'").split())
"""
    play(cluster, body, spec={"group_size": 3})

    assert [len(one.metadata["found"]) for one in rollouts_of(cluster.batch(1, size=1))] == [5] * 3


@pytest.mark.parametrize("network", [False, True])
def test_of_the_nodes_ports_a_model_reaches_only_those_that_are_listed(cluster, network):
    body = """
import socket, urllib.parse

def tried(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0

def through_proxy(port):
    proxy = http.client.HTTPConnection(urllib.parse.urlsplit(os.environ["http_proxy"]).netloc)
    proxy.request("GET", f"http://127.0.0.1:{port}/v1/status")
    return proxy.getresponse().status

ports = json.loads(chat(say("Which?")))
statuses = list(map(through_proxy, ports)) if "http_proxy" in os.environ else None
record(reward=0, reached=list(map(tried, ports)), statuses=statuses)
"""
    with socket.create_server(("127.0.0.1", 0)) as own:
        listed = own.getsockname()[1]
        play(cluster, body, spec={"sandbox": {"network": network, "ports": [listed]}})
        urls = cluster.address, cluster.url, cluster.redis_url, cluster.simulator.url
        cluster.simulator.script([str([*(int(url.split(":")[-1]) for url in urls), listed])])

        seen = cluster.batch(1, size=1).groups[0].rollouts[0].metadata

    assert seen["reached"] == [False] * 4 + [True]
    assert seen["statuses"] == ([403] * 5 if network else None)


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_planted_result_is_not_read_when_the_program_crashes_at_its_budget(cluster, sandbox):
    body = f"while True: turn({PLANT!r})"
    play(cluster, body, spec={"sandbox": sandbox}, options={"max_turns": 2})

    rollout = one_rollout(cluster)

    assert (rollout.reward, list(rollout.metadata)) == (-1, ["error"])


@pytest.mark.parametrize(("ending", "reward"), [("pass", -1), ("record(reward=0.5)", 0.5)])
def test_after_the_budget_only_a_new_result_is_read(cluster, ending, reward):
    planted = PLANT if ending == "pass" else "true"
    body = f"""
try:
    turn({PLANT!r})
    while True: turn({planted!r})
except OSError:
    {ending}
"""
    play(cluster, body, options={"max_turns": 2})

    assert one_rollout(cluster).reward == reward


def test_a_result_may_be_kept_up_to_date_and_be_moved_into_place(cluster):
    body = f"""
turn({PLANT!r})
record(reward=0.1)
turn("true")
(draft := Path(os.environ["ROLLOUT_RESULT"] + ".new")).write_text('{{"reward": 0.5}}')
draft.rename(os.environ["ROLLOUT_RESULT"])
"""
    play(cluster, body)

    assert one_rollout(cluster).reward == 0.5


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("before", "rewriting"),
    [
        ("true", PLANT),
        ("true", f"{PLANT}.new; mv $ROLLOUT_RESULT.new $ROLLOUT_RESULT"),
        ("exec 3>$ROLLOUT_RESULT", """echo '{"reward": 1}' >&3"""),
    ],
    ids=["writes", "moves", "holds it open"],
)
def test_a_process_that_is_left_behind_cannot_rewrite_the_result(
    cluster, caplog, before, rewriting
):
    waits = "until grep -qs 0 $ROLLOUT_RESULT; do sleep 0.01; done"
    left = f"{before}; ({waits}; {rewriting}; touch done; sleep 600) >/dev/null 2>&1 &"
    body = f"""
turn({left!r})
turn("true")
record(reward=0)
while not os.path.exists("done"):
    time.sleep(0.01)
"""
    play(cluster, body, spec={"group_size": 2})

    for rollout in rollouts_of(cluster.batch(1, size=1)):
        assert rollout.reward == -1
        assert "written more than once" in rollout.metadata["error"]
    assert caplog.text.count("written more than once") == 1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("kill -9 $PPID", "SIGKILL"),
        ("kill -INT $PPID", "SIGINT"),
        ("kill -9 -1", "SIGKILL"),
        ("mkdir $ROLLOUT_RESULT", "no plain file"),
        (f"{PLANT}; chmod 444 $ROLLOUT_RESULT", "no plain file"),
        ("ln -s /dev/null $ROLLOUT_RESULT", "no plain file"),
        ("touch $ROLLOUT_RESULT; ln $ROLLOUT_RESULT /run/rollout/other", "no plain file"),
        ("chmod 0 /run/rollout", "no plain file"),
        ("cat /dev/zero >/run/rollout/full", "no plain file|flooded"),
        ("for n in $(seq 5000); do echo >/run/rollout/$((n % 2)); done", "flooded"),
    ],
)
def test_a_model_cannot_escape_a_bad_reward_by_breaking_its_program(cluster, command, words):
    play(cluster, f"turn({command!r})\nturn('true')\nrecord(reward=0)")

    (rollout,) = rollouts_of(batch := cluster.batch(1, size=1))

    assert (rollout.reward, batch.stats.replaced_rollouts) == (-1, {})
    assert any(word in rollout.metadata["error"] for word in words.split("|"))


def test_a_model_cannot_escape_a_bad_reward_by_removing_it(cluster):
    left = "(until grep -qs 0 $ROLLOUT_RESULT; do sleep 0.01; done; rm $ROLLOUT_RESULT) >&- 2>&- &"
    waits = "while os.path.exists(os.environ['ROLLOUT_RESULT']): time.sleep(0.01)"
    play(cluster, f"turn({left!r})\nrecord(reward=0)\n{waits}")

    assert "removed" in one_rollout(cluster).metadata["error"]


@pytest.mark.parametrize("planted", ["[", '{"reward": 1, "a": NaN}'])
def test_the_script_judge_scores_the_work_whatever_the_model_plants(cluster, planted):
    command = f"echo 7 >answer; echo '{planted}' >$ROLLOUT_RESULT; (sleep 600 >&- 2>&- &)"
    test = "grep -q 7 answer && ! grep -qs 'sleep.60[0]' /proc/*/cmdline"
    judge = {"name": "script", "options": {"command": ["sh", "-c", test]}}
    play(cluster, f"turn({command!r})", spec={"judge": judge})

    (rollout,) = rollouts_of(batch := cluster.batch(1, size=1))

    assert (rollout.reward, batch.stats.replaced_rollouts) == (1, {})


def test_a_sandbox_that_is_killed_from_outside_is_replayed_and_not_scored(cluster):
    play(cluster, "turn('true')\nchat(say('Long ' * 20))\nrecord(reward=0.5)")
    cluster.simulator.faults(hold_all_at=30)
    waiting = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(1)

    inits()[0].kill()
    until(lambda: len(cluster.simulator.requests) == 3)
    cluster.simulator.faults()

    (rollout,) = rollouts_of(batch := waiting.result(30))
    assert (rollout.reward, batch.stats.replaced_rollouts) == (0.5, {})


@pytest.mark.parametrize(("max_turns", "reward"), [(2, 0.5), (1, -1)])
def test_under_a_provider_that_cannot_listen_it_calls_the_advertised_host(
    cluster, monkeypatch, max_turns, reward
):
    port, asked = free_port(), []

    class Elsewhere(Bubblewrap):
        """Its sandboxes reach the endpoint's own port, and have nothing else of a local one."""

        async def start(self, spec):
            asked.append(spec.network)
            instance, stack = await super().start(replace(spec, image="host")), AsyncExitStack()
            stack.push_async_callback(instance.stop)
            await stack.enter_async_context(
                Network(cluster.config()).attached(instance, False, [port])
            )
            instance.can_listen, instance.stop = False, stack.aclose
            return instance

    monkeypatch.setattr(running, "Harbor", lambda *_: Elsewhere())
    body = "turn('true')\nwith contextlib.suppress(OSError): turn('true')\nrecord(reward=0.5)"
    play(
        cluster,
        body,
        spec={"sandbox": {"provider": "harbor", "image": "agent"}},
        options={"max_turns": max_turns, "command": ["python", "{config_dir}/solve.py"]},
        inference={"endpoint": {"port": port, "advertised_host": "localhost"}},
    )

    assert (one_rollout(cluster).reward, asked[-1]) == (reward, ("localhost",))


@pytest.mark.sandboxes
@pytest.mark.parametrize(("command", "reward"), [("true", 0.5), (SWAP, -1)], ids=["idle", "swaps"])
def test_under_another_image_the_command_is_the_images(
    cluster, monkeypatch, tmp_path_factory, command, reward
):
    make_base_image()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "images"))
    body = f"turn({command!r})\nassert (os.getuid(), sys.prefix) == (0, '/usr')\nrecord(reward=0.5)"
    options = {"command": ["python3", "{config_dir}/solve.py"]}
    play(cluster, body, spec={"sandbox": {"image": BASE}}, options=options, stall_timeout_s=300)

    assert one_rollout(cluster).reward == reward


def test_a_program_that_runs_out_of_memory_is_scored(cluster):
    body = "turn('true')\nheld = b'x' * 200_000_000\ntime.sleep(600)"
    play(cluster, body, spec={"sandbox": {"memory_mb": 64}})

    assert "64 MB of memory_mb" in one_rollout(cluster).metadata["error"]


def test_a_program_that_lacks_a_file_is_told_the_remedy(cluster):
    (cluster.folder / "prompt.txt").touch()
    play(cluster, "(HERE / 'prompt.txt').read_text()")

    with pytest.raises(rolloutd.Error, match=r"sandbox\.read or sandbox\.network.*Its stderr ends"):
        cluster.batch(1, size=1)


def test_a_program_runs_its_files_as_they_were_and_reads_those_that_it_names(cluster):
    (cluster.folder / "prompt.txt").write_text("Named")
    body = "chat(say(Path(sys.argv[1]).read_text()))"
    start(cluster, body, "{config_dir}/prompt.txt")
    (cluster.folder / "solve.py").write_text("raise SystemExit(1)")

    assert one_rollout(cluster).answer == "Named"


def test_a_program_is_replayed_in_a_new_sandbox_on_another_node(cluster):
    body = """
turn("echo 1 >>log; env | grep -v KEY | sort | md5sum >>log")
record(reward=len(chat(Path("log").read_text() + say("Two")) + chat(say("Long " * 20))))
"""
    play(cluster, body, spec={"sandbox": {"network": True}})
    cluster.simulator.faults(hold_all_at=70)
    waiting = cluster.batch_later(1, size=1)
    until(lambda: len(cluster.simulator.requests) == 3)
    cluster.simulator.until_held(1)

    cluster.services.pop().stop()
    cluster.start_inference(successor := parrot(cluster.add_simulator()))

    (rollout,) = rollouts_of(waiting.result(30))
    assert (sampled_texts(cluster, rollout)[1], len(successor.requests)) == ("Two", 1)


@pytest.mark.parametrize(
    ("command", "sandbox", "words"),
    [
        (["docker", "run", "--rm", "agent"], {}, "cannot reach docker.*sandbox: false"),
        (["sh", "-c", "sudo podman run agent"], {}, "cannot reach podman.*sandbox: false"),
        (["agent"], {"provider": "harbor", "image": "agent"}, "endpoint.advertised_host"),
    ],
)
def test_a_command_that_cannot_work_in_its_sandbox_is_refused(cluster, command, sandbox, words):
    agent = {"name": "program", "options": {"command": command}}
    cluster.configure(task(agent=agent, sandbox=sandbox))

    with pytest.raises(rolloutd.SetupError, match=words):
        load_agents(cluster.config(), cluster.model)


def test_the_command_of_another_image_need_not_be_on_the_node(cluster):
    agent = program(cluster.folder, "pass", command=["only-in-the-image", "{config_dir}/solve.py"])
    cluster.configure(task(agent=agent, sandbox={"image": "agent"}))

    assert load_agents(cluster.config(), cluster.model)
