"""The processes that answer queries, and the server that has no run."""

import asyncio
import os
import time
from contextlib import aclosing

import aiohttp
import psutil
import pytest

import rolloutd
from rolloutd.buffer.api.rest.app import http_server
from rolloutd.buffer.query.past import Past
from rolloutd.config import Config
from rolloutd.config.services import History
from rolloutd.history.readers import Readers
from rolloutd.history.reading import Reading
from tests.support.past import HACK, NEW, OLD, strip_tokens, write_past


class Calls:
    """Stands for a query. Its process finds `function` by name, so that is a built-in."""

    def __init__(self, function, *arguments):
        self.__reduce_ex__ = lambda _: (function, arguments)


@pytest.mark.slow
async def test_a_query_that_overruns_or_dies_ends_only_its_own_process(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    async with aclosing(Readers(str(write_past(tmp_path)), History())) as readers:
        with pytest.raises(rolloutd.Conflict, match="ended with status 3"):
            await readers.ask(Reading.branch, Calls(os._exit, 3))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(readers.ask(Reading.branch, Calls(time.sleep, 600)), 0.5)
        answers = await asyncio.gather(*(readers.ask(Reading.branch, "") for _ in range(5)))
        assert {answer.branch for answer in answers} == {NEW}
    async with aclosing(Readers(str(tmp_path), History(search_timeout_s=0.5))) as readers:
        with pytest.raises(rolloutd.LimitExceeded, match="search_timeout_s"):
            await readers.ask(Reading.branch, Calls(time.sleep, 600))
        assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
async def test_a_history_is_served_with_no_run_and_no_tokenizer(tmp_path):
    strip_tokens(write_past(tmp_path) / "rollouts" / "00000001.parquet")
    tokens = {"token": "a" * 32, "read_token": "b" * 32}
    config = Config(model="none", tasks=[{}], buffer={"http_port": 0}, **tokens)
    async with (
        aclosing(Readers(str(tmp_path), None)) as readers,
        http_server(config, None, Past(readers), None) as port,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):

        async def get(path, status=200, token="b" * 32, **params):
            headers = {"Authorization": f"Bearer {token}"}
            async with session.get(f"/v1/{path}", params=params, headers=headers) as reply:
                assert reply.status == status, await reply.text()
                return await reply.json()

        outline = await get("history")
        assert (outline["live"], outline["branch"], outline["run"]) == (False, NEW, "past")
        assert len((await get("history/steps", branch=OLD))["steps"]) == 10
        assert (await get("search", text=HACK, branch=OLD, limit=0))["by_step"]["7"] == 1
        answers = await get("history/groups", where='{"task_name": "held", "model_step": 8}')
        assert [(one["group_id"], one["reward_mean"]) for one in answers["groups"]] == [(89, 1)]
        on_old, on_new = await get("groups/71", branch=OLD), await get("groups/71")
        assert (on_old["reward_mean"], on_new["reward_mean"]) == (1, 0.5)
        assert HACK in on_old["rollouts"][1]["segments"][0]["text"]
        assert (await get("groups/10"))["rollouts"][1]["segments"][0]["text"] == "no idea"
        assert (await get("groups/20/rollouts/200"))["response_ids"] == [5, 6]
        await get("groups/100", 404)
        await get("status", 404)
        await get("search", 400, regex="(")
        await get("search", 404, branch="../other")
        await get("search", 401, token="wrong")
