"""What rolloutd relies on in SGLang's HTTP API, traps included.

Every test runs against both the simulator and the real server, so that they cannot drift apart.
"""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request

import aiohttp
import pytest

from rolloutd.system.child import tethered
from tests.support import models, real_sglang
from tests.support.cluster import ADMIN_KEY, free_port
from tests.support.loop import until

PROMPT = [50, 51, 52, 53]
CONTEXT = 1024
MEMORY = 2304  # Tokens. Three long prompts fit, and four do not.
LONG = 600


def launch(kind, model_dir, log):
    port = free_port()
    command = [sys.executable, "-m", "rolloutd", "simulate", "--context-length", str(CONTEXT)]
    if kind == "real":
        command = [real_sglang.SERVE]
    command += ["--model-path", str(model_dir), "--port", str(port), "--max-running-requests", "2"]
    command += ["--admin-api-key", ADMIN_KEY, "--incremental-streaming-output"]
    command += ["--max-total-tokens", str(MEMORY)]
    process = subprocess.Popen(
        tethered(command, grace_s=2), stdin=subprocess.PIPE, stdout=log, stderr=log
    )
    process.url = f"http://127.0.0.1:{port}"
    return process


@pytest.fixture(
    scope="module", params=["simulator", pytest.param("real", marks=pytest.mark.sglang)]
)
def server(request, model_dir, tmp_path_factory):
    path = real_sglang.small_model() if request.param == "real" else model_dir
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("wb") as output, launch(request.param, path, output) as process:

        def ready():
            assert process.poll() is None, log.read_text()[-3000:]
            try:
                with urllib.request.urlopen(f"{process.url}/ready", timeout=5):
                    return True
            except OSError as error:
                getattr(error, "close", bool)()
                time.sleep(0.2)
                return False

        until(ready, real_sglang.START_TIMEOUT_S)
        process.model = str(path)
        yield process


class Api:
    def __init__(self, session):
        self._session = session

    async def call(self, path, body=None, key=ADMIN_KEY):
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
        async with self._session.request(method, path, json=body, headers=headers) as response:
            text = await response.text()
        return response.status, json.loads(text) if text.startswith("{") else text

    async def generate(self, ids=PROMPT, top=None, **params):
        params = {"max_new_tokens": 4, "ignore_eos": True} | params
        body = {"input_ids": ids, "sampling_params": params, "return_logprob": True}
        return await self.call("/generate", body | (top or {}))

    async def ids(self, ids=PROMPT, **params):
        return (await self.generate(ids, **params))[1]["output_ids"]

    async def cached(self, ids):
        return (await self.generate(ids, max_new_tokens=1))[1]["meta_info"]["cached_tokens"]

    async def start_long(self, rid, ids=PROMPT):
        """Starts a request that would take many seconds, and returns once the server has it."""
        before = await self.load()
        tokens = min(1000, CONTEXT - len(ids))
        task = asyncio.create_task(self.generate(ids, {"rid": rid}, max_new_tokens=tokens))
        await self.until_load(before + 1)
        return task

    async def load(self):
        (load,) = (await self.call("/v1/loads"))[1]["loads"]
        return load["num_running_reqs"] + load["num_waiting_reqs"]

    async def until_load(self, count):
        async with asyncio.timeout(30):
            while await self.load() != count:  # noqa: ASYNC110 - the server has no event for this
                await asyncio.sleep(0.02)

    async def version(self):
        return (await self.call("/model_info"))[1]["weight_version"]


@pytest.fixture
async def api(server):
    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(force_close=True)
    ) as session:
        api = Api(session)
        yield api
        if server.poll() is None:
            await api.call("/continue_generation", {})
            await api.call("/abort_request", {"abort_all": True})
            await api.until_load(0)


@pytest.fixture
def rid():
    return secrets.token_hex(4)


def finish(reply):
    return reply["meta_info"]["finish_reason"]


async def test_an_empty_session_is_a_lock_that_lapses_and_leaves_the_server_idle(api, rid):
    lock = {"session_id": rid, "capacity_of_str_len": 0}
    assert (await api.call("/open_session", lock))[0] == 200

    status, refusal = await api.call("/open_session", lock)
    assert (status, "still open" in refusal["error"]["message"]) == (400, True)
    assert (await api.call("/flush_cache", {}))[0] == 200
    await api.call("/close_session", {"session_id": rid})
    assert (await api.call("/open_session", lock | {"timeout": 0.1}))[0] == 200
    async with asyncio.timeout(30):
        while (await api.call("/open_session", lock))[0] != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def test_a_reply_has_new_tokens_their_logprobs_and_the_version(api):
    status, reply = await api.generate()

    meta = reply["meta_info"]
    assert (status, len(reply["output_ids"]), finish(reply)["type"]) == (200, 4, "length")
    assert [entry[1:] for entry in meta["output_token_logprobs"]] == [
        [i, None] for i in reply["output_ids"]
    ]
    assert all(entry[0] <= 0 for entry in meta["output_token_logprobs"])
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (4, 4)
    assert meta["weight_versions"] == [{"version": await api.version(), "start": 0, "end": 4}]


async def test_a_stop_token_is_part_of_the_output_and_beats_the_length(api):
    (first,) = await api.ids(max_new_tokens=1, temperature=0)

    _, reply = await api.generate(
        max_new_tokens=1, temperature=0, stop_token_ids=[first], ignore_eos=False
    )

    assert (reply["output_ids"], finish(reply)) == ([first], {"type": "stop", "matched": first})


async def test_min_new_tokens_holds_a_stop_token_back(api):
    (first,) = await api.ids(max_new_tokens=1, temperature=0)

    ids = await api.ids(min_new_tokens=3, temperature=0, stop_token_ids=[first], ignore_eos=False)

    assert len(ids) > 3


async def test_a_stop_string_is_sought_only_in_the_requests_own_output(api):
    _, whole = await api.generate(max_new_tokens=2, temperature=0)
    stop = {"stop": [whole["text"]], "temperature": 0}

    _, unbroken = await api.generate(**stop)
    _, resumed = await api.generate(PROMPT + whole["output_ids"][:1], max_new_tokens=2, **stop)

    assert (unbroken["output_ids"], finish(unbroken)["matched"]) == (
        whole["output_ids"],
        whole["text"],
    )
    assert finish(resumed)["type"] == "length"


async def test_a_seeded_request_resumes_as_if_unbroken(api):
    if os.environ.get("SGLANG_VERSION", "").startswith("0.5"):
        pytest.skip("0.5 ignores seeds unless deterministic inference is on")
    whole = await api.ids(max_new_tokens=8, sampling_seed=7)

    assert await api.ids(PROMPT + whole[:4], sampling_seed=7) == whole[4:]
    assert await api.ids(max_new_tokens=8, sampling_seed=8) != whole


async def test_a_stream_gives_new_tokens_at_its_interval_with_their_total_and_version(api):
    params = {"max_new_tokens": 60, "temperature": 0}

    _, text = await api.generate(top={"stream": True}, stream_interval=20, **params)

    *events, done = [line.removeprefix("data: ") for line in text.splitlines() if line]
    ids = []
    for event in map(json.loads, events):
        ids += event["output_ids"]
        meta = event["meta_info"]
        assert [entry[1] for entry in meta["output_token_logprobs"]] == event["output_ids"]
        assert (meta["completion_tokens"], meta["weight_version"]) == (
            len(ids),
            await api.version(),
        )
    assert (done, ids) == ("[DONE]", await api.ids(**params))
    assert 2 <= len(events) <= 4


async def test_a_refused_stream_is_an_event_with_a_code(api):
    status, text = await api.generate(top={"stream": True}, max_new_tokens=CONTEXT)

    error = json.loads(text.splitlines()[0].removeprefix("data: "))["error"]
    assert (status, error["code"]) == (200, 400)
    assert "context length" in error["message"]


@pytest.mark.parametrize(
    ("ids", "params"),
    [
        ([], {}),
        (PROMPT, {"max_new_tokens": -1}),
        (PROMPT, {"temperature": -1}),
        (PROMPT, {"min_new_tokens": 5}),
    ],
)
async def test_bad_input_is_refused(api, ids, params):
    assert (await api.generate(ids, **params))[0] == 400


async def test_the_context_is_not_clamped_and_the_longest_input_is_served(api):
    longest = (await api.call("/server_info"))[1]["max_req_input_len"]

    for ids, budget in (PROMPT, CONTEXT), ([50] * (longest + 1), 1):
        status, reply = await api.generate(ids, max_new_tokens=budget)
        assert status == 400
        assert "context length" in json.dumps(reply) or "allowed length" in json.dumps(reply)
    assert len(await api.ids([50] * (longest - 1), max_new_tokens=1)) == 1


async def test_an_abort_returns_partial_tokens_and_none_for_a_queued_request(api, rid):
    calls = [await api.start_long(f"{rid}-{letter}") for letter in "abc"]

    await api.call("/abort_request", {"abort_all": True})

    (_, running), _, (status, queued) = await asyncio.gather(*calls)
    assert (status, finish(running)["type"], finish(queued)["type"]) == (200, "abort", "abort")
    assert 0 < len(running["output_ids"]) == len(running["meta_info"]["output_token_logprobs"])
    assert queued["output_ids"] == []
    assert "prompt_tokens" not in queued["meta_info"]


async def test_an_abort_also_ends_requests_whose_id_it_begins(api, rid):
    calls = [await api.start_long(f"{rid}-1"), await api.start_long(f"{rid}-10")]
    assert (await api.generate(top={"rid": f"{rid}-1"}))[0] == 400, "an id in flight is taken"

    await api.call("/abort_request", {"rid": f"{rid}-1"})

    assert [finish(reply)["type"] for _, reply in await asyncio.gather(*calls)] == ["abort"] * 2


async def test_an_early_abort_is_remembered_once(api, rid):
    if os.environ.get("SGLANG_VERSION", "").startswith("0.5"):
        pytest.skip("0.5 forgets them")
    assert await api.call("/abort_request", {"rid": rid}) == (200, "")

    replies = [(await api.generate(top={"rid": rid}))[1] for _ in range(2)]

    assert [finish(reply)["type"] for reply in replies] == ["abort", "length"]


async def test_closing_the_connection_stops_the_work(api, rid):
    (await api.start_long(rid)).cancel()

    await api.until_load(0)

    assert (await api.call("/flush_cache?timeout=10", {}))[0] == 200


async def test_a_flush_is_refused_while_busy_and_empties_the_cache_when_idle(api, rid):
    call = await api.start_long(rid)
    assert (await api.call("/flush_cache", {}))[0] == 400
    await api.call("/abort_request", {"rid": rid})
    await call
    assert (await api.generate())[1]["meta_info"]["cached_tokens"] == 3

    assert (await api.call("/flush_cache?timeout=10", {}))[0] == 200

    assert (await api.generate())[1]["meta_info"]["cached_tokens"] == 0


async def test_a_next_turn_finds_all_but_the_last_sampled_token_cached(api):
    await api.call("/flush_cache?timeout=10", {})
    turn = await api.ids()

    assert await api.cached([*PROMPT, *turn, 60, 61]) == len(PROMPT) + len(turn) - 1
    assert await api.cached([*PROMPT[:2], 60, 61]) == 2


async def test_running_requests_evict_the_least_recently_used_and_share_a_prefix(api, rid):
    oldest, second, third, new = ([token] * LONG for token in (60, 61, 62, 63))
    await api.call("/flush_cache?timeout=10", {})
    assert [await api.cached(ids) for ids in (oldest, second, third)] == [0, 0, 0]
    assert await api.cached(oldest) == LONG - 1

    calls = [await api.start_long(f"{rid}-{letter}", new) for letter in "ab"]
    async with asyncio.timeout(60):
        while (load := (await api.call("/v1/loads"))[1]["loads"][0])["num_running_reqs"] < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    await api.call("/abort_request", {"abort_all": True})
    await asyncio.gather(*calls)

    assert LONG <= load["num_used_tokens"] < 2 * LONG, "neither the cache nor a second copy counts"
    assert load["token_usage"] == round(load["num_used_tokens"] / MEMORY, 4)
    assert (load["max_total_num_tokens"], load["max_running_requests"]) == (MEMORY, 2)
    assert (load["num_total_tokens"], load["recent_cache_hit_rate"]) == (load["num_used_tokens"], 0)
    assert (await api.call("/server_info"))[1]["max_total_num_tokens"] == MEMORY
    assert [await api.cached(ids) for ids in (oldest, third, second)] == [LONG - 1, LONG - 1, 0]


async def test_a_paused_server_holds_new_requests_where_abort_all_misses_them(api):
    await api.call("/pause_generation", {})
    held = asyncio.create_task(api.generate())
    assert not (await asyncio.wait([held], timeout=0.5))[0]
    assert [(await api.call(path))[0] for path in ("/ready", "/model_info")] == [503, 200]

    await api.call("/abort_request", {"abort_all": True})
    await api.call("/continue_generation", {})

    assert finish((await held)[1])["type"] == "length"


async def test_an_update_sets_the_version_and_empties_the_cache(api, server, rid):
    await api.generate()

    _, outcome = await api.call(
        "/update_weights_from_disk", {"model_path": server.model, "weight_version": rid}
    )

    meta = (await api.generate())[1]["meta_info"]
    assert outcome["success"]
    assert (meta["weight_version"], meta["cached_tokens"], await api.version()) == (rid, 0, rid)
    assert (await api.call("/server_info"))[1]["weight_version"] == "default"


async def test_the_checksum_follows_the_weights_and_nothing_else(api, server, tmp_path):
    async def checksum_of(path):
        await api.call("/update_weights_from_disk", {"model_path": str(path)})
        await api.generate()
        body = {"action": "checksum", "skip_tensor_list": ["experts"], "selector": "target"}
        assert (await api.call("/weights_checker", body, key="none"))[0] == 401
        return (await api.call("/weights_checker", body))[1]["per_engine_checksum"]

    changed = await asyncio.to_thread(models.write_changed_weights, server.model, tmp_path, seed=1)

    first, other, again = [await checksum_of(p) for p in (server.model, changed, server.model)]

    assert first == again != other


async def test_a_folder_with_no_weights_is_refused_and_serving_goes_on(api, tmp_path):
    before = await api.version(), await api.ids(temperature=0)

    status, outcome = await api.call(
        "/update_weights_from_disk", {"model_path": str(tmp_path), "weight_version": "x"}
    )

    assert (status, outcome["success"]) == (400, False)
    assert outcome["message"].startswith("Failed to get weights iterator")
    assert (await api.version(), await api.ids(temperature=0)) == before


async def test_relabelling_aborts_everything(api, rid):
    call = await api.start_long(rid)

    assert (await api.call("/update_weight_version", {"new_version": rid}))[0] == 200

    assert (finish((await call)[1])["type"], await api.version()) == ("abort", rid)


async def test_admin_routes_need_the_admin_key(api):
    for path in (
        "/abort_request",
        "/flush_cache",
        "/update_weights_from_disk",
        "/continue_generation",
    ):
        assert (await api.call(path, {}, key="wrong"))[0] == 401
    assert (
        await api.call(
            "/generate",
            {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}},
            key="wrong",
        )
    )[0] == 200


async def test_last_of_all_an_id_outside_the_vocabulary_kills_the_server(api, server):
    with pytest.raises(aiohttp.ClientError):
        await api.generate([50, 10**6])

    assert await asyncio.to_thread(server.wait, 120) is not None
