"""The REST routes."""

import json
import shutil
from urllib.parse import quote

import pytest

from rolloutd.core import limits
from tests.support.cluster import free_port, rollouts_of, rows_of, task
from tests.support.loop import until

CONFIRMED = {"confirm": True}


def test_the_status_says_what_the_batch_waits_for(cluster):
    cluster.start(workers=0).status()
    cluster.batch_later(1)

    status = until(lambda: (s := cluster.api("GET", "status"))["waiting_s"] and s)

    assert status["waiting_for"] == "a worker (no inference service is connected)"
    assert (status["train_step"], status["model_step"], status["counts"]["completed"]) == (0, 0, 0)
    assert [cluster.http("GET", path)[0] for path in ("/healthz", "/readyz", "/docs")] == [200] * 3


def test_a_standby_is_alive_but_not_ready(cluster):
    cluster.start(workers=0).status()
    cluster.start_buffer(buffer={"grpc_port": free_port()})

    assert [cluster.http("GET", path)[0] for path in ("/healthz", "/readyz", "/v1/status")] == [
        200,
        503,
        503,
    ]
    assert "rolloutd_leader 0.0" in cluster.http("GET", "/metrics")[1]


def test_statistics_outlive_their_batches_and_follow_a_rewind(cluster):
    buffer = cluster.start(task(judge="plugins:length"), retain_batches=1)
    batches = [cluster.step(step) for step in (1, 2, 3)]
    cluster.restart_buffer()
    buffer.status()

    shown = cluster.api("GET", "batches")["batches"]

    assert [(batch["train_step"], batch["kept"]) for batch in shown] == [
        (1, False),
        (2, False),
        (3, True),
    ]
    rewards = [r.reward for r in rollouts_of(batches[1])]
    assert shown[1]["stats"]["reward_mean"] == sum(rewards) / 4
    assert shown[0]["stats"]["step_time_s"] is None
    assert 0 < shown[1]["stats"]["wait_time_s"] < shown[1]["stats"]["step_time_s"]
    buffer.start(1, cluster.weights[1])
    buffer.start(3, cluster.weights[3])
    assert [batch["train_step"] for batch in cluster.api("GET", "batches")["batches"]] == [1]


def test_a_resume_brings_back_the_statistics_of_its_own_past(cluster):
    buffer = cluster.start()
    for step in 1, 2:
        cluster.step(step)
    buffer.save("two")
    saved = [batch["stats"] for batch in cluster.api("GET", "batches")["batches"]]
    buffer.start(fresh=True)
    cluster.step(1, size=3)

    buffer.resume("two", replace=True)

    assert [batch["stats"] for batch in cluster.api("GET", "batches")["batches"]] == saved


def test_a_group_shows_its_text_by_model_step(cluster):
    rows = [{"question": f"What is {n} + 1?", "odd": [float("nan"), "\ud800"]} for n in range(9)]
    cluster.start(task(rows=rows, sampling={"min_tokens": 9, "max_tokens": 9}), strategy="async")
    cluster.simulator.faults(hold_all_at=4)
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(4)
    cluster.simulator.release(0)
    call.result()
    cluster.simulator.faults()
    cluster.update(1)
    (group,) = cluster.batch(2, size=1).groups

    shown = cluster.api("GET", f"groups/{group.group_id}")

    assert (shown["prompt"], shown["metadata"]) == (
        "<s>user: What is 1 + 1?\nassistant:",
        {"odd": [None, "?"]},
    )
    first, rollout = shown["rollouts"][0], group.rollouts[0]
    assert [(s["model_step"], s["tokens"]) for s in first["segments"]] == [(0, 4), (1, 5)]
    assert "".join(segment["text"] for segment in first["segments"]) == rollout.response
    tokens = cluster.api("GET", f"groups/{group.group_id}/rollouts/{rollout.rollout_id}")
    assert tokens["logprobs"] == rollout.logprobs.tolist()


def test_queries_are_paged(cluster):
    cluster.start()
    cluster.batch(1, size=5)
    where = {"group_id": {"$gt": 1}}

    posted = cluster.api("POST", "groups/query", {"where": where, "limit": 2, "order": "newest"})
    got = cluster.api("GET", f"groups?where={quote(json.dumps(where))}&offset=3")

    assert (posted["total"], [g["group_id"] for g in posted["groups"]]) == (4, [5, 4])
    assert (got["total"], [g["group_id"] for g in got["groups"]]) == (4, [5])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "route", ["groups/delete", "groups/requeue", "reset", "checkpoints/a/resume"]
)
def test_a_destructive_route_needs_confirming_and_offers_a_dry_run(cluster, route):
    cluster.start().save("a")
    cluster.ready_groups(1, 3)
    before, body = cluster.stored(), {"where": {}} if route.startswith("groups") else {}

    status, refusal = cluster.http("POST", f"/v1/{route}", body)
    dry = cluster.api("POST", route, body | {"dry_run": True} | CONFIRMED)

    assert (status, '"confirm": true' in refusal["error"]["message"]) == (400, True)
    assert dry.get("changed") == 3 or dry["discarded"] == {"completed": 3}
    assert cluster.stored() == before
    cluster.api("POST", route, body | CONFIRMED)
    assert cluster.stored() != before


@pytest.mark.slow
def test_failed_groups_are_requeued_and_delivered_ones_are_left_alone(cluster):
    cluster.start(task(group_size=1), max_staleness=None)
    cluster.simulator.faults(fail_on_token=cluster.model.tokenizer.encode(" 0")[-1])
    assert rows_of(cluster.batch(1, size=1)) == [1]

    cluster.simulator.faults()
    edited = cluster.api("POST", "groups/requeue", {"where": {}} | CONFIRMED)

    assert (edited["matched"], edited["changed"]) == (2, 1)
    assert rows_of(cluster.batch(2)) == [0, 2]


def test_deleting_a_running_group_stops_its_requests(cluster):
    cluster.start()
    cluster.simulator.faults(hold_next_at=[2, 2])
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(2)

    cluster.api("POST", "groups/delete", {"where": {"status": "running"}} | CONFIRMED)

    assert rows_of(call.result()) == [1]
    cluster.simulator.until_held(0)


def test_a_patch_steers_the_run_and_holds_until_the_file_is_edited(cluster):
    tasks = task("a"), task("b")
    cluster.start(*tasks, max_staleness=None)
    patch = {"tasks": [{"name": "a", "weight": 3, "production": {"max_staleness": 7}}]}

    shown = cluster.api("PATCH", "config", patch)

    assert [(t["weight"], t["production"]["max_staleness"]) for t in shown["tasks"]] == [
        (3, 7),
        (1, None),
    ]
    cluster.restart(*tasks, max_staleness=None)
    assert cluster.step(1, size=4).stats.task_batch_sizes == {"a": 3, "b": 1}
    cluster.restart(task("a", weight=0.25), task("b"), max_staleness=None)
    assert cluster.batch(2, size=5).stats.task_batch_sizes == {"a": 1, "b": 4}
    assert cluster.api("GET", "config")["tasks"][0]["production"]["max_staleness"] == 7


def test_a_tighter_staleness_bound_applies_to_what_is_held(cluster):
    cluster.start(max_staleness=None)
    cluster.ready_groups(1, 4)
    cluster.step(1)

    cluster.api("PATCH", "config", {"production": {"max_staleness": 0}})

    batch = cluster.batch(2)
    assert [(group.row, group.staleness, group.attempts) for group in batch.groups] == [
        (2, 0, 1),
        (3, 0, 1),
    ]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("method", "path", "body", "status", "kind", "words"),
    [
        ("GET", "/v1/nothing", None, 404, "NotFound", "see /docs"),
        ("GET", "/v1/reset", None, 405, "InvalidRequest", "Method Not Allowed"),
        ("GET", "/v1/groups/7", None, 404, "NotFound", "no group 7"),
        ("GET", "/v1/groups?where=%7B", None, 400, "InvalidRequest", "not JSON"),
        ("POST", "/v1/groups/query", "{oops", 400, "InvalidRequest", "not JSON"),
        ("POST", "/v1/groups/query", {"wher": {}}, 400, "InvalidRequest", "wher"),
        ("POST", "/v1/weights", {"model_step": 3, "path": "x"}, 409, "Conflict", "ahead of"),
        ("POST", "/v1/checkpoints", {"name": "../x"}, 400, "InvalidRequest", "letters"),
        (
            "PATCH",
            "/v1/config",
            {"production": {"strategy": "async"}},
            400,
            "InvalidRequest",
            "unknown key",
        ),
        ("PATCH", "/v1/config", {"tasks": [{"name": "sum"}]}, 400, "InvalidRequest", "mean 'sums'"),
    ],
)
def test_errors_share_one_shape(cluster, method, path, body, status, kind, words):
    cluster.start(workers=0).status()

    code, reply = cluster.http(method, path, body)

    assert (code, reply["error"].keys(), reply["error"]["type"]) == (
        status,
        {"type", "message"},
        kind,
    )
    assert words in reply["error"]["message"]


def test_a_body_past_the_limit_is_refused(cluster):
    cluster.start(workers=0)

    assert cluster.http("POST", "/v1/groups", " " * (limits.REQUEST_BYTES + 1))[0] == 413


def test_a_page_on_another_origin_cannot_drive_the_api(cluster):
    buffer = cluster.start(workers=0)
    buffer.status()
    rebound = {"Host": "evil.example:8000", "Origin": "http://evil.example:8000"}

    for headers in {"Origin": "http://evil.example"}, {"Origin": "null"}, rebound:
        assert cluster.http("POST", "/v1/pause", **headers)[0] == 403
    assert cluster.http("GET", "/v1/status", Host="evil.example")[0] == 403
    assert not buffer.status().paused

    assert cluster.http("POST", "/v1/pause", Origin=cluster.url)[1]["paused"]
    assert cluster.http("GET", "/v1/status", Host="buffer:8000")[0] == 200


def test_tokens_guard_everything_but_the_probes_and_the_empty_pages(cluster):
    cluster.configure()
    cluster.start_buffer(token="writer", read_token="reader")
    until(lambda: cluster.http("GET", "/readyz")[0] == 200)

    def codes(token):
        calls = [
            ("GET", "/"),
            ("GET", "/metrics"),
            ("POST", "/v1/groups/query"),
            ("POST", "/v1/pause"),
        ]
        return [cluster.http(*call, Authorization=f"Bearer {token}")[0] for call in calls]

    assert codes("wrong") == [200, 401, 401, 401]
    assert codes("reader") == [200, 200, 200, 403]
    assert codes("writer") == [200] * 4
    assert cluster.http("GET", "/dashboard/../../access.py")[0] == 404


def test_secrets_reach_no_log_no_config_and_no_checkpoint(cluster, start_redis, caplog):
    caplog.set_level("DEBUG", "rolloutd")
    cluster.redis_url = start_redis("--requirepass", "SECRET1").replace("//", "//:SECRET1@")
    judge = {
        "name": "plugins:constant",
        "options": {"api_key": "SECRET2", "url": "http://u:SECRET3@h"},
    }
    cluster.configure(
        task(judge=judge), inference={"api_key": "SECRET4", "sglang_args": ["--api-key", "SECRET5"]}
    )
    cluster.settings |= {"token": "SECRET6", "read_token": "SECRET7"}
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())
    cluster.client.close()
    cluster.client = type(cluster.client)(cluster.address, "SECRET6")
    cluster.step(1)

    saved = cluster.client.save("a")
    status, config = cluster.http("GET", "/v1/config", Authorization="Bearer SECRET7")

    assert (status, config["tasks"][0]["judge"]["name"]) == (200, "plugins:constant")
    archive = shutil.make_archive(cluster.folder / "all", "tar", saved.path)
    assert "SECRET" not in json.dumps(config) + caplog.text
    assert b"SECRET" not in (cluster.folder / archive).read_bytes()


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["for the run", "for a task", "after a start"])
def test_a_patch_that_would_get_the_trainer_refused_is_itself_refused(cluster, way):
    buffer = cluster.start(task(group_size=1))
    cluster.step(1, size=64)
    if way == "after a start":
        buffer.start(model_step=1, path=cluster.weights[1])
    before = cluster.api("GET", "config")

    def patch(batches):
        change = {"production": {"max_buffered_batches": batches}}
        body = {"tasks": [{"name": "sums"} | change]} if way == "for a task" else change
        return cluster.http("PATCH", "/v1/config", body)

    status, reply = patch(5000)

    assert (status, cluster.api("GET", "config")) == (413, before)
    assert "with batch_size 64, the buffer could come to hold 320256" in reply["error"]["message"]
    assert patch(4000)[0] == 200
    assert len(cluster.batch(2, size=64).groups) == 64


def test_counters_count_a_token_once_through_a_resume_and_a_new_term(cluster):
    buffer = cluster.start()
    cluster.ready_groups(1, 2)
    buffer.save("ready")

    def produced():
        return cluster.metrics()["rolloutd_produced_tokens_total", "sums"]

    tokens = produced()
    buffer.resume("ready", replace=True)
    assert produced() == tokens > 0

    cluster.restart_buffer()
    assert produced() == 0  # Prometheus would add any other value to what it has seen.
    assert cluster.step(1).stats.produced_tokens == tokens
    assert cluster.step(2).stats.produced_tokens == produced()


def test_both_services_give_metrics(cluster):
    port = free_port()
    cluster.start(task(judge="plugins:length"), inference={"http_port": port})
    batches = [cluster.step(step) for step in (1, 2)]

    of_buffer, cluster.url = cluster.metrics(), f"http://127.0.0.1:{port}"

    tokens = sum(batch.stats.produced_tokens for batch in batches)
    assert of_buffer["rolloutd_produced_tokens_total", "sums"] == tokens
    assert of_buffer["rolloutd_groups", "archived", "sums"] == 4
    assert of_buffer["rolloutd_batch_reward_mean", "sums"] == batches[1].stats.reward_mean
    assert (
        cluster.metrics()["rolloutd_worker_tokens_total", cluster.client.status().workers[0].name]
        == tokens
    )
    assert cluster.http("GET", "/readyz")[0] == 200
