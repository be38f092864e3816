"""Run by the Python of a clean environment: probe.py MODEL [VISION_MODEL]

It loads every module, agent, judge and filter, and calls the judges and filters, since an import
may wait for the first call. It prints the names of the packages that some module missed.
"""

import asyncio
import importlib
import io
import json
import pkgutil
import sys

from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

import rolloutd
from rolloutd.config import Config
from rolloutd.core.group import write_group
from rolloutd.inference.agents import registry as agents
from rolloutd.inference.sandboxes.lazy import LazySandbox
from rolloutd.inference.service import load_agents
from rolloutd.model.files import load_model_files
from rolloutd.plugins.host import FILTERS
from rolloutd.plugins.judges import registry as judges
from rolloutd.plugins.pool import open_plugins
from rolloutd.sandbox.running import Sandboxes
from rolloutd.v1 import rollout_pb2

# A built-in that is not listed gets no options, and a judge gets "A" as the answer and the label.
AGENT_OPTIONS = {
    "multi_turn": {"environment": "builtins:print"},
    "tool": {"tools": ["calculator"]},
    "program": {"command": ["true"]},
}
ANSWERS_AND_LABELS = {
    "math": (r"\boxed{\frac{2}{4}}", "0.5"),
    "code": ("```python\nimport numpy\nadd = numpy.add\n```", ["assert add(1, 2) == 3"]),
}


def judge_options(url):
    return {
        "regex": {"pattern": "(A)"},
        "http": {"url": url},
        "llm": {"url": url, "model": "grader", "rubric": "Is it right?"},
        "script": {"command": "python -m pytest --version"},
        "weighted": {"parts": {"right": {"judge": "exact"}}},
        "by_source": {"sources": {}, "default": "exact"},
    }


def missing_packages():
    missing = set()
    for module in pkgutil.walk_packages(rolloutd.__path__, "rolloutd."):
        try:
            if not module.name.endswith(("__main__", "vllm.extension")):  # Others run these.
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            missing.add(error.name)
    return sorted(missing)


def config_of(kind, names, options):
    plugins = [{"name": name, "options": options.get(name, {})} for name in names]
    tasks = [{"name": p["name"], "judge": "exact", kind: p} for p in plugins]
    return Config.model_validate({"model": sys.argv[1], "tasks": tasks})


def group_of(answer, label, rewards):
    tokens = {"response_ids": [1], "logprobs": [0], "model_step": 0, "finish_reason": "stop"}
    rollouts = [
        rolloutd.Rollout(response=answer, reward=reward, metadata={"reward": 1}, **tokens)
        for reward in rewards
    ]
    messages = [{"role": "user", "content": "Answer."}]
    group = rolloutd.Group(prompt_ids=[1], rollouts=rollouts, label=label, messages=messages)
    return rollout_pb2.Group.FromString(b"".join(write_group(group)))


async def full_marks(request):
    grade = {"choices": [{"message": {"content": "Score: 10"}, "finish_reason": "stop"}]}
    return web.json_response(grade if "completions" in request.path else {"reward": 1})


async def call_judges_and_filters():
    app = web.Application()
    app.router.add_post("/{path:.*}", full_marks)
    names = [name for name in judges.BUILT_IN if name != "none"]
    async with TestServer(app) as server:
        options = judge_options(str(server.make_url("/v1")))
        config = config_of("judge", names, options)
        async with open_plugins(config) as pool, Sandboxes(config) as sandboxes:
            for name in names:
                group = group_of(*ANSWERS_AND_LABELS.get(name, ("A", "A")), [None])
                sandbox = LazySandbox(sandboxes, config.task_by_name[name], group)
                (score,) = await pool.judge(name, group, sandboxes={0: sandbox})
                await sandbox.remove()
                assert score.reward == 1, (name, score)
    async with open_plugins(config_of("filter", FILTERS, {})) as pool:
        for name in FILTERS:
            assert await pool.keep(name, group_of("A", "A", [0, 1])), name


def expand_an_image(folder):
    vision = load_model_files(folder).vision
    Image.new("RGB", (56, 112)).save(picture := io.BytesIO(), "PNG")
    assert vision.expand([vision.token_id], [picture.getvalue()]) == [vision.token_id] * 8


if __name__ == "__main__":
    assert rolloutd.__file__.startswith(sys.prefix)
    load_agents(config_of("agent", agents.BUILT_IN, AGENT_OPTIONS), load_model_files(sys.argv[1]))
    asyncio.run(call_judges_and_filters())
    for folder in sys.argv[2:]:
        expand_an_image(folder)
    print(json.dumps(missing_packages()))
