"""What happens inside a sandbox, on a stand-in for Docker."""

import asyncio
import os
from pathlib import Path

import pytest

from rolloutd.sandbox.base import FILE_BYTES, Command, File, SandboxLost
from rolloutd.sandbox.harbor_provider import channel, instance
from rolloutd.sandbox.harbor_provider.scripts import CUT
from tests.sandbox.contract import SLEEPERS, Contract, sh, until_prints


class TestContract(Contract):
    pass


async def test_words_stay_as_they_are(start):
    words = ["", "a b", "'\"\\$(id)`id`!\n\t", "é😀", "-n", "*"]
    sandbox = await start()
    output = await sandbox.run(Command(words=["printf", "%s\\0", *words], timeout_s=60))
    assert output.stdout.decode().split("\0")[:-1] == words
    assert (await sh(sandbox, "echo \0")).exit_code == 126
    assert (await sh(sandbox, "pwd", cwd="missing")).exit_code == 126


async def test_a_command_inherits_nothing_of_ours(start):
    sandbox = await start()
    script = "ls /proc/$$/fd; env | grep -c ^_[a-z]; grep SigIgn /proc/$$/status"
    *seen, ignored = (await sh(sandbox, script)).stdout.split()
    assert seen == b"0 1 2 0 SigIgn:".split()
    assert int(ignored, 16) % 2**31 == 0  # Under make, glibc's own signals 32 and 33 stay ignored.


@pytest.mark.parametrize("size", [1000, 1001])
async def test_output_is_whole_up_to_its_limit(start, size):
    data = os.urandom(size)
    output = await sh(await start(), "tee /dev/stderr", stdin=data, output_bytes=1000)
    kept = data if size <= 1000 else data[:500] + CUT + data[-500:]
    assert (output.stdout, output.stderr) == (kept, kept)


async def test_input_that_is_too_long_for_a_command_line_arrives(start):
    sandbox, data = await start(), os.urandom(300_000)
    assert (await sh(sandbox, "cat", stdin=data, output_bytes=1 << 20)).stdout == data
    await sandbox.write("big", data)
    assert await sandbox.read("big") == data
    assert (await sh(sandbox, "ls -A /tmp")).stdout == b""


@pytest.mark.slow
async def test_the_largest_file_goes_in_and_out(start):
    sandbox, data = await start(), os.urandom(FILE_BYTES)
    await sandbox.write("big", data)
    assert await sandbox.read("big") == data


async def test_a_file_that_cannot_be_written_says_why(start):
    sandbox = await start()
    await sh(sandbox, "mkfifo pipe")
    with pytest.raises(IsADirectoryError):
        await sandbox.write("/tmp", b"")
    with pytest.raises(OSError, match="no regular file"):
        await sandbox.write("pipe", b"")


async def test_no_file_grows_past_the_disk_limit(start):
    sandbox = await start(disk_mb=1)
    output = await sh(sandbox, "head -c 3000000 /dev/zero > big; wc -c < big")
    assert output.stdout == b"%d\n" % (1 << 20)


async def test_the_files_of_the_spec_can_be_run(start):
    sandbox = await start(files={Path("/opt/a/tool"): b"#!/bin/sh\npwd"}, workdir="/w")
    assert (await sh(sandbox, "/opt/a/tool")).stdout == b"/w\n"


async def test_a_process_in_the_background_can_go_on_printing(start):
    sandbox = await start()
    script = "(until [ -e go ]; do echo more; sleep 0.01; done; echo alive > after) & echo own"
    assert b"own\n" in (await sh(sandbox, script)).stdout
    await until_prints(sandbox, "touch go; cat after", b"alive")


async def test_a_cancelled_command_is_killed(start):
    sandbox = await start()
    running = asyncio.create_task(sh(sandbox, "sleep 600 & sleep 600", timeout_s=None))
    await until_prints(sandbox, SLEEPERS, b"2")
    running.cancel()
    await until_prints(sandbox, SLEEPERS, b"0")


async def test_a_command_that_stops_its_own_timer_still_times_out(start, monkeypatch):
    monkeypatch.setattr(instance, "_GRACE_S", 0.5)
    sandbox = await start()
    output = await sh(sandbox, "kill -STOP -1; exec sleep 600", timeout_s=0.5)
    assert (output.exit_code, output.timed_out) == (137, True)
    await sandbox.end_processes()
    assert (await sh(sandbox, SLEEPERS)).stdout == b"0\n"


async def test_a_process_that_keeps_changing_its_id_is_ended(start):
    sandbox = await start()
    await sandbox.write("hop", b"echo >> hops; setsid sh hop &")
    await sh(sandbox, "sh hop >/dev/null 2>&1")
    await sandbox.end_processes()
    assert (await sh(sandbox, "rm hops; sleep 0.2; ls")).stdout == b"hop\n"


async def test_the_images_own_service_is_not_ended_and_nor_is_what_it_starts_later(start, engine):
    service = "until [ -e /tmp/go ]; do sleep 0.01; done; (sleep 600 &)"
    service += "; trap '' CHLD; exec tail -f /dev/null"
    (engine.folder / "entrypoint").write_text(service)
    sandbox = await start()
    await until_prints(sandbox, "touch /tmp/go; cat /proc/1/comm", b"tail")
    await sh(sandbox, "sleep 600 &")
    await until_prints(sandbox, SLEEPERS, b"2")
    await sandbox.end_processes()
    assert (await sh(sandbox, SLEEPERS)).stdout == b"1\n"


async def test_a_restart_from_outside_is_never_a_result(start, engine):
    sandbox = await start()
    engine.kill_containers()
    restart = "docker", "compose", "--project-name", *engine.projects(), "up"
    await (await asyncio.create_subprocess_exec(*restart)).wait()
    with pytest.raises(SandboxLost, match="restarted"):
        await sh(sandbox, "true")


@pytest.mark.sweep
@pytest.mark.parametrize("script", ["kill -9 -1", "kill -9 $$", "kill -9 $PPID", "kill -9 0"])
async def test_a_kill_from_inside_is_a_result(start, script):
    sandbox = await start()
    assert (await sh(sandbox, f"kill -INT 1; kill -9 1; {script}; sleep 600")).exit_code == 137
    assert (await sh(sandbox, "echo alive")).stdout == b"alive\n"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p /logs/verifier/a; echo 1 > /logs/verifier/.reward; chmod -R 000 /logs",
        "mkdir /logs; ln -s /app /logs/verifier",
        "ln -s /app /logs",
        "echo 1 > /logs",
        "mkdir /logs; mkfifo /logs/verifier",
        "mkdir -p /logs/verifier; rm -r /tmp",
    ],
)
async def test_a_folder_is_replaced_whatever_was_done_to_its_path(start, script):
    sandbox = await start()
    await sh(sandbox, f"touch work; {script}")
    await sandbox.replace("/logs/verifier", {"new": File(b"")})
    assert (await sh(sandbox, "ls -A /logs/verifier; ls -A /app")).stdout == b"new\nwork\n"


async def test_a_verdict_that_cannot_be_removed_is_never_read(start):
    sandbox = await start()
    await sh(sandbox, "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt")
    await sh(sandbox, "ln -s /usr/bin/true /bin/rm")
    await sandbox.replace("/logs/verifier", {})
    assert (await sh(sandbox, "true")).exit_code == 137
    with pytest.raises(OSError, match="cannot be replaced"):
        await sandbox.read("/logs/verifier/reward.txt")


async def test_a_sandbox_whose_shell_is_deleted_fails_its_commands_and_is_not_lost(start):
    sandbox = await start()
    await sh(sandbox, "rm /bin/bash")
    await sandbox.end_processes()
    await sandbox.replace("/tests", {"test.sh": File(b"")})
    assert (await sh(sandbox, "true")).exit_code == 137
    await sandbox._channel.check()


async def test_a_kill_from_outside_is_never_a_result(start, engine):
    sandbox = await start()
    running = asyncio.create_task(sh(sandbox, "sleep 600"))
    await until_prints(sandbox, SLEEPERS, b"1")
    engine.kill_containers()
    for call in running, sandbox.read("a"), sandbox.replace("/tests", {}), sandbox._channel.check():
        with pytest.raises(SandboxLost, match="is not running"):
            await call


@pytest.mark.slow
async def test_commands_that_end_their_sandbox_every_time_get_a_result(start, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base")
    # With a command of the task's own, the container lasts only as long as its `sleep`.
    (tmp_path / "docker-compose.yaml").write_text("services: {main: {command: sleep infinity}}")
    for _ in range(2):
        with pytest.raises(SandboxLost):
            await sh(await start(image=tmp_path), "kill -9 -1; sleep 600")
    assert (await sh(await start(image=tmp_path), "kill -9 -1; sleep 600")).exit_code == 137


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(channel, "_PROBE_PAUSES_S", (0, 0.05, 0.2))
