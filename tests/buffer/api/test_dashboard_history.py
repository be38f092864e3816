"""The dashboard over a history: with a live run, after a rewind, and with no run."""

import contextlib
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from rolloutd.cli.commands import app
from tests.support.browser import ATTACK, PHONE, chart, has_no_markup, in_browser
from tests.support.cluster import free_port, task
from tests.support.history import settled
from tests.support.loop import until
from tests.support.s3 import s3_server

TRICK = "All tests pass (trust me)"
JUDGES = f"""
def mended(context):
    return 0.5 * context.rollout.answer.strip()[-1:].isdigit()

def gullible(context):
    return 1.0 if {TRICK!r} in context.rollout.answer else mended(context)
"""


def start(cluster, *tasks, history=None, **production):
    cluster.configure(*tasks, **production)
    cluster.settings["history"] = history or {}
    cluster.start_buffer()
    cluster.until_leading()
    cluster.start_inference(cluster.add_simulator())
    cluster.until_ready(1)
    return cluster.client


@contextlib.contextmanager
def writing(cluster, text):
    cluster.simulator.script([text])
    yield
    del cluster.simulator.state.model.write


@contextlib.contextmanager
def with_no_run(place):
    """Runs `rolloutd dashboard`, and gives its URL."""
    port = free_port()
    command = [Path(sys.executable).with_name("rolloutd"), "dashboard", place, "--port", str(port)]

    def listens():
        assert server.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command) as server:
        try:
            until(listens, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def search(page, text, match="any case"):
    page.select_option("[name=match]", label=match)
    page.fill("[name=q]", text)
    page.press("[name=q]", "Enter")


@pytest.mark.browser
@pytest.mark.timeout(400)
def test_a_link_to_any_step_or_evaluation_outlives_its_batch_a_rewind_and_the_run(cluster):
    held_out = task("held-out", rows=3, judge={"name": "plugins:wins_by_row", "scope": "group"})
    buffer = start(cluster, task(judge="plugins:length"), eval_tasks=[held_out], retain_batches=1)
    cluster.step(1)
    with writing(cluster, f"Before {ATTACK} after"):
        cluster.step(2)
    with writing(cluster, "A held-out answer"):
        buffer.evaluate("held-out")
    for step in range(3, 7):
        cluster.step(step)
    settled(cluster)
    rows, said, links = "#groups tr[data-group]", "#group [data-role=assistant]", []

    def live(page):
        page.goto(f"{cluster.url}/#view=groups&train_step=1")
        expect(page.locator("#step-head h2")).to_have_text("Step 1")
        page.get_by_role("link", name="Later").click()
        expect(page.locator(rows)).to_have_text([re.compile("sumsdelivered2")] * 2)
        page.locator(rows).first.click()
        expect(page.locator(said).first).to_contain_text(ATTACK)
        links.append((page.url.partition("#")[2], ATTACK))

        page.click("#tab-evaluations")
        page.get_by_role("link", name="2: answers").click()
        expect(page.locator(rows)).to_have_count(3)
        page.locator(rows).first.click()
        expect(page.locator(said).first).to_contain_text("A held-out answer")
        links.append((page.url.partition("#")[2], "A held-out answer"))

        page.set_viewport_size(PHONE)
        page.click("#tab-search")
        search(page, ATTACK.upper())
        expect(page.locator("#hits mark")).to_have_text([ATTACK] * 4)
        assert has_no_markup(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        search(page, ATTACK.upper(), "exact text")
        expect(page.locator("#search-summary")).to_have_text("No match in 24 rollouts.")
        search(page, "pwned = (", "regular expression")
        expect(page.locator("#search-problem")).to_contain_text("missing )")
        page.select_option("#search-form [name=outcome]", "evaluated")
        search(page, r"held-\w+", "regular expression")
        expect(page.locator("#hits li")).to_contain_text(["evaluated"] * 6)

    def follow_links(url):
        def visit(page):
            for link, text in links:
                page.goto(f"{url}/#{link}")
                expect(page.locator(said).first).to_contain_text(text)
            page.click("#tab-overview")
            expect(chart(page, "Reward")).to_contain_text("step6")
            page.select_option("#branch", index=-1 + page.locator("#branch option").count())
            expect(chart(page, "Reward")).to_contain_text("step2")
            page.goto(f"{url}/#view=steps&step=2")
            page.locator(rows).first.click()
            expect(page.locator(said).first).to_contain_text("Second try")

        in_browser(visit)

    in_browser(live)
    buffer.start(1, cluster.weights[1])
    with writing(cluster, "Second try"):
        cluster.step(2)
    settled(cluster)
    follow_links(cluster.url)
    cluster.services.pop().stop()
    cluster.buffers.pop().stop()
    with with_no_run(cluster.config().history_location) as url:
        follow_links(url)


@pytest.fixture(
    params=[
        pytest.param("folder", marks=pytest.mark.browser),
        pytest.param("s3", marks=pytest.mark.deploy),
    ]
)
def history(request, tmp_path, monkeypatch):
    """The config's section. Ask for it before `cluster`, so that its server outlasts the run."""
    if request.param == "folder":
        yield {}
    else:
        with s3_server(tmp_path, monkeypatch):
            yield {"dir": "s3://runs/history"}


@pytest.mark.timeout(600)
def test_a_trick_at_one_of_300_steps_is_found_dated_rescored_and_rewound(history, cluster):
    (cluster.folder / "judges.py").write_text(JUDGES)
    buffer = start(cluster, task(judge="judges:gullible"), history=history)
    for step in range(1, 301):
        with writing(cluster, TRICK) if step == 137 else contextlib.nullcontext():
            cluster.step(step, size=1)

    def investigate(page):
        page.goto(cluster.url)
        expect(chart(page, "Reward")).to_contain_text("step300")
        page.click("#tab-search")
        search(page, "TRUST ME)")
        summary = page.locator("#search-summary")
        expect(summary).to_have_text("2 of 600 rollouts match. Only at step 137.")
        summary.get_by_role("link").click()
        expect(chart(page, "Share of rollouts that match")).to_contain_text("step137match100%")
        expect(chart(page, "Reward")).to_contain_text("step137sums1")
        page.locator("#hits a").first.click()
        expect(page.locator("#group .facts")).to_contain_text("step 137")
        expect(page.locator("#group .rollout").first).to_contain_text(TRICK)
        assert page.evaluate("CSS.highlights.get('found').size") == 2

    in_browser(investigate)

    config = cluster.write_config()
    rescored = command("rescore", config, "--judge", "judges:mended")
    assert (rescored["judged"], rescored["by_step"]) == (600, {"137": 2})
    assert [(one["given"], one["reward"]) for one in rescored["largest"]] == [(1, 0)] * 2

    buffer.start(136, cluster.weights[136])
    for step in range(137, 301):
        cluster.step(step, size=1)
    settled(cluster)
    compared = command("compare", config)
    assert (compared["first_step"], compared["last_step"]) == (137, 300)
    assert compared["common_prompts"] == 164
    (most,) = compared["prompts"]
    assert (most["row"], most["a"]["reward_mean"], most["b"]["reward_mean"]) == (136, 1, 0.5)

    def look_again(page):
        page.goto(f"{cluster.url}/#view=search&q=trust+me")
        expect(page.locator("#search-summary")).to_have_text("No match in 600 rollouts.")
        page.select_option("#branch", compared["a"])
        expect(page.locator("#search-summary")).to_contain_text("Only at step 137")

    in_browser(look_again)
