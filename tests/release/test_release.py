"""A program that was written against any release keeps working."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release import RELEASES, live, surface

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_dir):
    with live.running(tmp_path_factory.mktemp("run"), model_dir) as run:
        yield run


@pytest.mark.parametrize("kind", live.FACTS)
def test_every_fact_of_the_release_still_holds(run, release, kind):
    released = set((release / f"{kind}.txt").read_text().splitlines())

    assert surface.broken(released, set(live.FACTS[kind](run))) == []


def test_a_loss_or_a_new_demand_is_a_break_and_an_addition_is_none():
    released = {"f", "f > a", "f > a required", "f > b", "f > b = 1"}
    added = {"f > c", "f > c = 0", "g", "g > a", "g > a required"}

    assert surface.broken(released, (released | added) - {"f > a required"}) == []
    assert surface.broken(released, (released | {"f > c required"}) - {"f > b = 1"}) == [
        "lost: f > b = 1",
        "newly f > c required",
    ]


def test_a_config_with_every_key_and_built_in_passes(release, tmp_path, model_dir, certificates):
    shutil.copy(release / "every_key.yaml", tmp_path)
    for path in certificates.values():
        shutil.copy(path, tmp_path)
    shutil.copytree(model_dir, tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text('{"ask": "1 + 1?", "want": "2", "data_source": "sums"}\n')
    (tmp_path / "own.py").write_text(
        "def judge(context):\n    return [0 for _ in context.group.rollouts]\n"
        "def environment(context):\n    return None\n"
    )
    command = [sys.executable, "-m", "rolloutd", "check", tmp_path / "every_key.yaml"]

    checked = subprocess.run(command, capture_output=True, text=True)

    assert checked.returncode == 0, checked.stderr


def test_the_protos_break_nothing(release):
    buf = Path(sys.executable).with_name("buf")
    rules = json.dumps({"version": "v2", "breaking": {"use": ["FILE"]}})
    command = [buf, "breaking", ROOT / "proto", "--against", release / "proto", "--config", rules]

    checked = subprocess.run(command, cwd=release, capture_output=True, text=True)

    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_a_client_built_from_the_releases_protos_trains(run, release, tmp_path, model_dir):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", release / "proto"]
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run([*protoc, *outputs, *release.rglob("*.proto")], check=True)
    (tmp_path / "rolloutd" / "__init__.py").touch()  # It hides today's package.
    trainer = [sys.executable, Path(__file__).with_name("trainer.py")]

    printed = subprocess.check_output(
        [*trainer, run.address, model_dir, tmp_path], env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )

    steps = [json.loads(line) for line in printed.splitlines()]
    assert [(step["model_steps"], step["samples"]) for step in steps] == [
        ([n], 16) for n in range(3)
    ]
    assert max(step["error"] for step in steps) < 1e-3
