"""What goes into a program, and what any agent may hand back."""

import os
from pathlib import Path

import pytest

import rolloutd
from rolloutd.inference import service
from tests.inference.agents.test_programs import one_rollout, start
from tests.support.cluster import outside_group, task
from tests.support.loop import until

DEEP = """
from functools import reduce

def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 1)

async def in_metadata(context):
    await context.generate()
    context.metadata["deep"] = (nested(context.options["depth"]),)

async def in_a_reply(context):
    await context.generate()
    await context.reply([{"role": "user", "content": "", "deep": nested(context.options["depth"])}])
    await context.generate()

def environment(context):
    context.metadata["deep"] = nested(context.options["depth"])
"""


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_program_has_a_home_and_temporary_files_that_go_with_it(cluster, monkeypatch, sandbox):
    (cluster.folder / "login").touch()
    monkeypatch.setenv("HOME", str(cluster.folder))
    body = """
    import tempfile
    chat(say("One"))
    record(home=str(Path.home()), found=os.listdir(Path.home()), file=tempfile.mkstemp()[1])
    """
    start(cluster, body, spec={"sandbox": sandbox})

    seen = one_rollout(cluster).metadata

    assert seen["found"] == []
    until(lambda: not (Path(seen["home"]).exists() or Path(seen["file"]).exists()))


def test_the_endpoints_url_and_key_are_filled_into_the_command_and_the_variables(cluster):
    body = "chat(say('One')); record(arguments=sys.argv[1:], env=dict(os.environ))"
    env = {"THEIR_URL": "{base_url}", "THEIR_KEY": "Bearer {api_key}", "HOME": "{config_dir}"}
    arguments = 'provider={url="{base_url}"}', "{api_key}", "{prompt}"
    spec = {"rows": [{"prompt": "{api_key}"}]}
    start(cluster, body, *arguments, spec=spec, options={"env": env})

    seen = one_rollout(cluster).metadata

    url, key = seen["env"]["OPENAI_BASE_URL"], seen["env"]["OPENAI_API_KEY"]
    assert seen["arguments"] == [f'provider={{url="{url}"}}', key, "{api_key}"]
    assert [seen["env"][name] for name in env] == [url, f"Bearer {key}", str(cluster.folder)]
    assert seen["env"]["OPENAI_API_BASE"] == url


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_prompt_with_a_nul_is_refused_and_not_cut_short(cluster, sandbox):
    spec = {"rows": [{"prompt": "Before\0after"}], "sandbox": sandbox}
    start(cluster, "chat(say('One'))", "{prompt}", spec=spec, max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match=r"holds a NUL character.*ROLLOUT_INPUT"):
        cluster.batch(1, size=1)


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_prompt_that_no_argument_can_hold_is_refused_with_the_remedy(cluster, sandbox):
    spec = {"rows": [{"prompt": "word " * 20}], "sandbox": sandbox}
    start(cluster, "chat(say('One'))", "{prompt}" * 2000, spec=spec, max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match=r"Argument list too long.*ROLLOUT_INPUT"):
        cluster.batch(1, size=1)


def test_a_result_that_is_nested_too_deeply_fails_its_program(cluster):
    body = "chat(say('One')); record(deep=json.loads('[' * 400 + ']' * 400))"
    start(cluster, body, spec={"judge": "agent"}, max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match=r"ROLLOUT_RESULT.*nested over 64 levels"):
        cluster.batch(1, size=1)


@pytest.mark.sweep
@pytest.mark.parametrize("depth", [400, 5000])
@pytest.mark.parametrize("name", ["deep:in_metadata", "deep:in_a_reply", "multi_turn"])
def test_no_agent_can_store_what_is_nested_too_deeply(cluster, name, depth):
    (cluster.folder / "deep.py").write_text(DEEP)
    agent = {"name": name, "options": {"depth": depth, "environment": "deep:environment"}}
    cluster.start(task(agent=agent), max_rejected_streak=1)

    with pytest.raises(rolloutd.Error, match="nested over 64 levels"):
        cluster.batch(1, size=1)


def test_the_deepest_result_that_is_taken_can_be_shown(cluster):
    body = r"chat(say('One')); record(deep=json.loads('[' * 63 + ']' * 63), half='\ud800')"
    start(cluster, body)

    (group,) = cluster.batch(1, size=1).groups

    (shown,) = cluster.api("GET", f"groups/{group.group_id}")["rollouts"]
    assert shown["metadata"]["deep"] == group.rollouts[0].metadata["deep"]


def test_an_outside_agents_metadata_has_the_same_limit(cluster):
    cluster.start({"name": "outside"}, workers=0)
    group = outside_group(task_name="outside")
    for _ in range(400):
        group.rollouts[0].metadata = {"deep": group.rollouts[0].metadata}

    with pytest.raises(rolloutd.InvalidRequest, match="64 levels deep"):
        cluster.client.put_groups([group])


def test_max_programs_follows_the_cores_that_the_service_may_use(cluster, monkeypatch):
    counts = []
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(service, "Slots", counts.append)

    cluster.start()

    assert counts == [8 * len(os.sched_getaffinity(0))]
