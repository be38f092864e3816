"""The ATIF export of a rollout whose agent calls tools, starts a sub-agent and has compacted."""

import io
import json
import os
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import rolloutd
from rolloutd.cli.commands import app
from rolloutd.core.images import digest_of
from rolloutd.formats.atif import open_atif
from tests.support import endpoint
from tests.support.endpoint import TOOLS, call, user
from tests.support.program import say

SCOUT = Path(__file__).parents[2] / ".cache" / "clients" / "scout" / "bin" / "python"
SCOUT_LOADS = """
import asyncio, json, pathlib, sys
from harbor.models.trajectories import Trajectory
from inspect_scout import transcripts_db
from inspect_scout.sources import atif

async def main(folder, database):
    for path in pathlib.Path(folder).rglob("*.json"):
        Trajectory.model_validate_json(path.read_bytes())
    (one,) = loaded = [transcript async for transcript in atif(folder)]
    async with transcripts_db(database) as opened:
        await opened.insert(loaded)
        stored = await opened.transcript_ids()
    turns = [event for event in one.events if event.event == "model"]
    print(json.dumps({
        "stored": len(stored),
        "messages": [[m.role, getattr(m, "function", None)] for m in one.messages],
        "spans": [event.name for event in one.events if event.event == "span_begin"],
        "calls": [
            [bool(turn.span_id), [c.arguments["a"] for c in turn.output.message.tool_calls or ()]]
            for turn in turns
        ],
    }))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def exported(cluster, tmp_path):
    def work(*opening, words, between=lambda: None):
        messages = [*opening, user(words)]
        messages.append(asked := agent.chat(*messages, tools=TOOLS))
        between()
        for own in asked["tool_calls"]:
            messages.append({"role": "tool", "tool_call_id": own["id"], "content": say("Done.")})
        agent.chat(*messages, tools=TOOLS)

    agent = endpoint.start(cluster)
    agent.chat(user("A summary."))
    work(
        {"role": "system", "content": "Lead."},
        words=call("add", a=1, b=2) + call("add", a=3, b="Help the lead"),
        between=lambda: work(
            {"role": "system", "content": "Help the lead."}, words=call("add", a=5, b=6)
        ),
    )
    endpoint.finish(cluster, agent)
    words = ["export", "--format", "atif", "--out", str(tmp_path / "atif")]
    CliRunner().invoke(app, [*words, "--address", cluster.address], catch_exceptions=False)
    return tmp_path / "atif"


def test_every_turn_is_exported_and_a_sub_agent_hangs_on_the_call_that_began_it(exported):
    (folder,) = exported.iterdir()

    def steps_of(reference):
        return json.loads((folder / reference["trajectory_path"]).read_text())["steps"]

    earlier, *steps = steps_of({"trajectory_path": "trajectory.json"})

    (compacted,) = earlier["observation"]["results"][0]["subagent_trajectory_ref"]
    assert steps_of(compacted)[-1]["message"] == "A summary."
    assert [step["source"] for step in steps] == ["system", "user", "agent", "agent"]
    calls, results = steps[2]["tool_calls"], steps[2]["observation"]["results"]
    assert [one["source_call_id"] for one in results] == [one["tool_call_id"] for one in calls]
    assert "subagent_trajectory_ref" not in results[0]
    _, asks, answers = steps_of(*results[1]["subagent_trajectory_ref"])
    assert (asks["tool_calls"][0]["arguments"], answers["message"]) == ({"a": 5, "b": 6}, "Done.")
    assert say("Done.") in asks["observation"]["results"][0]["content"]


@pytest.mark.clients
def test_harbors_models_and_the_real_inspect_scout_load_it(exported, tmp_path):
    quiet = {"DO_NOT_TRACK": "1", "HARBOR_TELEMETRY": "off", "AWS_EC2_METADATA_DISABLED": "true"}
    quiet |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    command = [SCOUT, "-c", SCOUT_LOADS, exported, tmp_path / "scout"]

    done = subprocess.run(
        command, env=quiet | {"PATH": os.defpath}, cwd=tmp_path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    loaded = json.loads(done.stdout.splitlines()[-1])
    assert (loaded["stored"], loaded["spans"]) == (1, ["earlier_context", "new_conversation"])
    assert loaded["messages"].count(["tool", "add"]) == 2
    assert loaded["calls"] == [[True, []], [False, [1, 3]], [True, [5]], [True, []], [False, []]]


@pytest.mark.parametrize(("kind", "written"), [("JPEG", "JPEG"), ("BMP", "PNG")])
def test_an_image_is_a_file_of_a_type_that_atif_knows(tmp_path, kind, written):
    Image.new("RGB", (3, 2)).save(encoded := io.BytesIO(), kind)
    content = [{"type": "image", "digest": digest_of(data := encoded.getvalue())}]
    rollout = rolloutd.Rollout(response="Black", response_ids=[7], logprobs=[-1], model_step=0)
    messages = [{"role": "user", "content": content}]

    with open_atif(tmp_path / "out", "", None) as write:
        write(
            [rolloutd.Group(prompt_ids=[5], messages=messages, images=[data], rollouts=[rollout])]
        )

    (path,) = (tmp_path / "out").glob("*/trajectory.json")
    source = json.loads(path.read_text())["steps"][0]["message"][0]["source"]
    with Image.open(path.with_name(source["path"])) as image:
        assert (image.format, image.size) == (written, (3, 2))
        assert source["media_type"] == image.get_format_mimetype()


def test_broken_calls_are_kept_and_only_an_earlier_export_is_replaced(tmp_path):
    asks = {"id": "c", "function": {"name": "add", "arguments": "{1 +"}}
    messages = [{"role": "user", "content": "\ud800?"}, {"role": "assistant", "tool_calls": [asks]}]
    rollout = rolloutd.Rollout(response_ids=[7], logprobs=[-1], model_step=0, messages=messages)
    group = rolloutd.Group(prompt_ids=[5], messages=messages[:1], rollouts=[rollout])

    for _ in range(2):
        with open_atif(tmp_path / "out", "", None) as write:
            write([group, group])

    first, _ = sorted((tmp_path / "out").glob("*/trajectory.json"))
    prompt, turn = json.loads(first.read_text())["steps"]
    assert (prompt["message"], turn["tool_calls"][0]["arguments"]) == ("??", {"unparsed": "{1 +"})
    with (
        pytest.raises(rolloutd.InvalidRequest, match="not replaced"),
        open_atif(tmp_path, "", None),
    ):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
