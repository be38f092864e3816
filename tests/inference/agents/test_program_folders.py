"""What a judge gets of a sandbox's folder, and how writes to a result are told apart."""

import os
import subprocess
from pathlib import Path

import pytest

from rolloutd.inference.agents.program.copying import copy_out
from rolloutd.inference.agents.result_writes import Watcher
from tests.inference.agents.test_workdirs import dig


@pytest.fixture
def folders(tmp_path):
    for name in "inside", "copy":
        (tmp_path / name).mkdir()
    yield tmp_path / "inside", tmp_path / "copy"
    subprocess.run(["chmod", "-R", "u+rwx", tmp_path], check=True)
    subprocess.run(["rm", "-rf", tmp_path], check=True)  # pytest could not remove a deep folder.


def test_the_copy_has_no_special_file_and_no_link_that_leaves_it(folders, tmp_path):
    source, target = folders
    (tmp_path / "labels").write_text("SECRET")
    (source / "a/b").mkdir(parents=True)
    (source / "a/run").write_text("text")
    (source / "a/run").chmod(0o6755)
    os.mkfifo(source / "pipe")
    kept = {"near": "a/run", "absolute": "/app/a/run", "folder": "a/b", "a/b/top": "../.."}
    left_out = {"up": "../labels", "node": tmp_path / "labels", "loop": "loop", "nothing": "none"}
    left_out |= {"round": "a/b/top/../labels", "second": "up", "back": "/app/../labels"}
    for name, goal in (kept | left_out).items():
        (source / name).symlink_to(goal)

    copy_out(source, target, "/app")

    assert {path.name for path in target.iterdir()} == {"a", "near", "absolute", "folder"}
    assert (target / "folder/top/absolute").read_text() == "text"
    old, new = (source / "a/run").stat(), (target / "near").stat()
    assert (new.st_mode & 0o7777, new.st_mtime_ns) == (0o755, old.st_mtime_ns)


def test_the_copy_takes_no_more_room_than_the_folder_and_survives_any_depth(folders):
    source, target = folders
    with (source / "holes").open("wb") as file:
        file.write(b"start")
        file.seek(1 << 30)
        file.write(b"end")
    (source / "again").hardlink_to(source / "holes")
    dig(source, 1200)

    copy_out(source, target, "/app")

    with (target / "again").open("rb") as file:
        assert (file.read(6), file.seek(-4, os.SEEK_END), file.read()) == (
            *(b"start\0", (1 << 30) - 1, b"\0end"),
        )
    found = (target / "holes").stat()
    assert (found.st_nlink, found.st_blocks < 10_000) == (2, True)


async def test_writes_are_set_against_turns_even_if_the_service_was_busy(folders):
    result, watcher = folders[0] / "result.json", Watcher()

    with watcher.watching(result) as writes:
        result.write_text("1")
        writes.note_turn()
        assert (writes.count, writes.is_fresh) == (0, False)
        for _ in range(3):
            result.write_text("2")
        writes.catch_up()
        assert (writes.count, writes.is_fresh) == (3, True)
    watcher.close()


async def test_a_flood_that_drops_events_is_blamed_only_on_its_own_folder(folders):
    flooded, other = (folder / "result.json" for folder in folders)
    queue = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())  # noqa: ASYNC240
    watcher = Watcher()

    with watcher.watching(flooded) as guilty, watcher.watching(other) as innocent:
        with flooded.open("wb", 0) as one, flooded.with_name("x").open("wb", 0) as two:
            for _ in range(queue // 2 + 1):
                one.write(b"x"), two.write(b"x")
        innocent.catch_up()

        assert (guilty.is_flooded, innocent.is_flooded, innocent.is_unknown) == (True, False, True)
        innocent.note_turn()
        assert not innocent.is_unknown
    watcher.close()
