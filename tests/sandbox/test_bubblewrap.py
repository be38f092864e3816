import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from rolloutd.sandbox.base import Command, File, SandboxError, SandboxLost
from tests.sandbox.contract import SLEEPERS, Contract, sh, until_prints
from tests.support.loop import until
from tests.support.processes import are_gone


@pytest.fixture
def shared(tmp_path):
    (folder := tmp_path / "shared").mkdir(mode=0o755)
    return folder


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


class TestContract(Contract):
    pass


async def test_it_sees_the_nodes_programs_and_nothing_else_of_it(start, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "s3cret")
    (secret := tmp_path / "secret").write_text("s3cret")
    sandbox, other = await start(), await start()
    await sh(other, "echo s3cret > /tmp/theirs; sleep 600 &")
    look = f"env; cat {secret} {__file__} /tmp/theirs /etc/shadow /proc/*/environ; {SLEEPERS}; ls"
    output = await sh(sandbox, look)
    assert b"s3cret" not in output.stdout
    assert b"root:" not in output.stdout
    assert output.stdout.endswith(b"0\n")
    assert (await sh(sandbox, "python -c 'import pytest' && pwd")).stdout == b"/app\n"


async def test_only_its_own_folders_can_be_written(start, shared):
    sandbox = await start(read=[shared])
    places = f"/ /etc /usr/bin /dev {sys.prefix}/bin {shared} {shared.parent} /app /tmp $HOME"
    output = await sh(sandbox, f"for d in {places}; do touch $d/x 2>/dev/null && echo $d; done")
    assert output.stdout.split() == [b"/app", b"/tmp", b"/home/agent"]
    top = Path(*shared.parts[:3])
    for attempt in f"mv {top} /tmp/moved", "mount -o remount,rw /usr", "unshare -Urm true":
        assert (await sh(sandbox, attempt)).exit_code != 0


async def test_what_is_hidden_does_not_show_under_what_is_read(start, shared, tmp_path):
    (shared / "state").mkdir()
    for name in "open", "rows.jsonl", "state/dump":
        (shared / name).write_text(f"<{name}>")
    (alias := tmp_path / "alias").symlink_to(shared)
    hidden = [alias / "rows.jsonl", shared / "state"]
    sandbox = await start(read=[shared, alias], hidden=hidden, files={shared / "open": b"<held>"})
    output = await sh(sandbox, f"cat {shared}/* {shared}/*/* {alias}/* {alias}/*/*")
    assert output.stdout == b"<held><open>"


async def test_a_path_that_cannot_be_shown_is_named(start, tmp_path):
    with pytest.raises(SandboxError, match=r"there is no .*missing"):
        await start(read=[tmp_path / "missing"])


async def test_a_link_never_leads_a_read_or_a_write_outside(start, shared):
    (outside := shared / "outside").write_text("theirs")
    outside.chmod(0o666)
    sandbox = await start()
    await sh(sandbox, f"ln -s {outside} link; ln -s /proc/1/root{outside} through")
    for name in "link", "through":
        with pytest.raises(FileNotFoundError):
            await sandbox.read(name)
        with pytest.raises(FileNotFoundError):
            await sandbox.write(name, b"ours")
    assert outside.read_text() == "theirs"


async def test_its_network_is_only_what_the_service_listens_on(start):
    sandbox = await start()
    with socket.create_server(("127.0.0.1", 0)) as outside, await sandbox.listen(80) as inside:
        call = (
            "python -c \"import socket; socket.create_connection(('localhost', %d)).send(b'hi')\""
        )
        assert b"refused" in (await sh(sandbox, call % outside.getsockname()[1])).stderr
        assert (await sh(sandbox, call % 80)).exit_code == 0
        with inside.accept()[0] as connection:
            assert connection.recv(2) == b"hi"


async def test_a_stream_takes_the_place_of_input_and_output(start):
    sandbox, (ours, theirs) = await start(), socket.socketpair()
    with ours, theirs:
        ours.sendall(b"hello\n")
        output = await sh(sandbox, 'read word; echo "$word!"; echo aside >&2', stream=theirs)
        assert (ours.recv(100), output.stderr) == (b"hello!\n", b"aside\n")


async def test_the_process_that_takes_too_much_memory_is_killed_and_no_other(start):
    sandbox = await start(memory_mb=64)
    hog = "import time; held = b'x' * 200_000_000; time.sleep(600)"
    output = await sh(sandbox, f'sleep 600 & exec python -c "{hog}"')
    assert (output.exit_code, output.out_of_memory, output.timed_out) == (137, True, False)
    assert (await sh(sandbox, SLEEPERS)).stdout == b"1\n"


async def test_a_full_disk_stops_the_sandboxs_writes_and_not_its_tests(start):
    sandbox = await start(disk_mb=8)
    output = await sh(sandbox, "head -c 5000000 /dev/zero > a && head -c 5000000 /dev/zero >/tmp/b")
    assert b"No space left" in output.stderr
    await sandbox.replace("/tests", {"test.sh": File(b"echo 1 > /logs/verifier/reward.txt")})
    await sandbox.replace("/logs/verifier", {})
    await sh(sandbox, "sh /tests/test.sh")
    assert await sandbox.read("/logs/verifier/reward.txt") == b"1\n"


async def test_processes_are_limited_and_can_still_be_ended(start):
    sandbox = await start(processes=20)
    output = await sh(sandbox, "for n in $(seq 100); do sleep 600 & echo $n; done")
    assert int(output.stdout.split()[-1]) < 20
    await sandbox.end_processes()
    assert (await sh(sandbox, SLEEPERS)).stdout == b"0\n"


async def test_a_process_that_keeps_changing_its_pid_and_killing_others_is_ended(start):
    sandbox = await start()
    hopper = """
        import os, contextlib
        while not os.fork():
            with open("beat", "a") as beat, contextlib.suppress(OSError):
                beat.write(".")
                os.kill(-1, 9)
        os._exit(0)
    """
    await sandbox.run(Command(words=["python", "-c", textwrap.dedent(hopper)], timeout_s=60))
    async with sandbox.folder(".") as folder:
        await asyncio.to_thread(until, (folder / "beat").exists)
    await sandbox.end_processes()
    before = await sandbox.read("beat")
    assert (await sh(sandbox, "sleep 0.2; cat beat")).stdout == before


async def test_no_command_can_lose_its_own_sandbox(start):
    sandbox = await start()
    for attack in (
        "kill -9 -1",
        "kill -9 1; kill -STOP 1; kill -INT 1",
        "kill -9 $PPID",
        "kill -9 $$",
    ):
        await sh(sandbox, attack)
    await sh(sandbox, "prlimit --pid 1 --cpu=0 --as=1; (true &); chmod 000 /app /logs /tmp")
    await sandbox.end_processes()
    await sandbox.replace("/logs/verifier", {"kept": File(b"1")})
    assert await sandbox.read("/logs/verifier/kept") == b"1"


@pytest.mark.parametrize("victim", ["sandbox-keeper", "sandbox-init", "sandbox-handler"])
async def test_a_kill_from_outside_is_never_a_result(start, victim):
    sandbox = await start()
    running = asyncio.create_task(sh(sandbox, "sleep 600"))
    await until_prints(sandbox, SLEEPERS, b"1")
    members = family(sandbox.keeper_pid)
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):  # One kill may end the others.
            if member.name() == victim:
                member.kill()
    with pytest.raises(SandboxLost):
        await running
    await sandbox.stop()
    await asyncio.to_thread(until, lambda: are_gone(members))


@pytest.mark.slow
async def test_waiting_for_a_core_does_not_count_against_a_command(start):
    """The command needs a third of its limit, and the others leave it a fifth of a core."""
    sandbox, core = await start(), min(os.sched_getaffinity(0))
    spin = "import time\nwhile time.process_time() < %s: pass"
    rivals = [await start() for _ in range(4)]
    for rival in rivals:
        await sh(rival, f"taskset -c {core} setsid python -c '{spin % 600}' &")
    output = await sh(sandbox, f"taskset -c {core} python -c '{spin % 0.5}'", timeout_s=1.5)
    assert (output.exit_code, output.timed_out) == (0, False)


async def test_cancelling_a_command_kills_it(start):
    sandbox = await start()
    running = asyncio.create_task(sh(sandbox, "sleep 600; true"))
    await until_prints(sandbox, SLEEPERS, b"1")
    running.cancel()
    await until_prints(sandbox, SLEEPERS, b"0")


async def test_a_server_in_the_background_can_go_on_logging(start):
    sandbox = await start()
    await sh(sandbox, "(until [ -e go ]; do sleep 0.01; done; seq 100000 && echo done > log) &")
    await until_prints(sandbox, "touch go; cat log", b"done")


def test_a_killed_service_leaves_no_process_or_mount():
    service = """
        import asyncio
        from rolloutd.sandbox.base import Command, Spec
        from rolloutd.sandbox.bubblewrap import Bubblewrap

        async def main():
            await (provider := Bubblewrap()).open()
            sandbox = await provider.start(Spec())
            await sandbox.run(Command(words=["sh", "-c", "setsid sleep 600 &"], timeout_s=60))
            print(flush=True)
            await asyncio.sleep(600)

        asyncio.run(main())
    """
    mounts = Path("/proc/self/mountinfo").read_text()
    command = [sys.executable, "-c", textwrap.dedent(service)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        members = family(process.pid)
        assert "sandbox-init" in [member.name() for member in members]
        os.kill(process.pid, signal.SIGKILL)
    until(lambda: are_gone(members))
    assert Path("/proc/self/mountinfo").read_text() == mounts
