"""The dashboard, in headless Chromium."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

import rolloutd
from tests.support.cluster import outside_group, task

pytestmark = pytest.mark.browser

ATTACK = '<script>window.pwned = 1</script><img src=x onerror="window.pwned = 1">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def in_browser(visit):
    """In a thread of its own, since Playwright leaves an event loop running in the one it uses."""

    def browse():
        names = ("chromium", "chromium-browser", "google-chrome")
        program = next(filter(None, map(shutil.which, names)), None)
        assert program, f"these tests need one of {names} on PATH"
        with (
            sync_playwright() as tool,
            tool.chromium.launch(executable_path=program, args=QUIET) as browser,
        ):
            page, troubles, fetched = browser.new_page(), [], []
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("request", lambda request: fetched.append(request.url))
            expect.set_options(timeout=20_000)
            visit(page)
        assert troubles == []
        return fetched

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(browse).result()


def test_it_follows_a_live_run_and_shows_model_output_as_text(cluster):
    buffer = cluster.start(
        task(judge="plugins:length"), workers=0, strategy="async", max_staleness=3
    )
    ids = cluster.model.tokenizer.encode(ATTACK, add_special_tokens=False)
    steps = [0] * 10 + [1] * (len(ids) - 10)
    attack = rolloutd.Rollout(
        response_ids=ids, logprobs=[-1] * len(ids), response_model_steps=steps
    )

    def visit(page):
        page.goto(cluster.url)
        expect(page.locator("#workers")).to_contain_text("No inference service is connected")
        expect(page.locator("#no-batches")).to_be_visible()
        call = cluster.batch_later(1)
        expect(page.locator("#waiting")).to_contain_text("Batch 1 waits for a worker")

        cluster.start_inference(cluster.add_simulator())
        call.result()
        cluster.update(1)
        reward = cluster.step(2).stats.reward_mean
        expect(page.locator("#workers .ready")).to_be_visible()
        expect(page.locator("#charts canvas")).to_have_count(6)
        expect(page.locator(".u-legend").first).to_contain_text(str(int(reward)))

        group = outside_group(rollouts=[attack] * 2, label=ATTACK)
        (group_id,) = buffer.put_groups([group]).group_ids
        page.fill("#where", f'{{"{ATTACK[:8]}": 1}}')
        page.press("#where", "Enter")
        expect(page.locator("#search-problem")).to_contain_text("unknown field '<script>'")
        page.fill("#where", f'{{"group_id": {group_id}}}')
        page.press("#where", "Enter")
        expect(page.locator("#found")).to_have_text("1 to 1 of 1")
        page.click("#groups button")

        expect(page.locator("#group pre").last).to_have_text(ATTACK)
        expect(page.locator("#group pre .shade-0").last).to_have_text(ATTACK[:10])
        expect(page.locator("#group pre .shade-1").last).to_have_attribute("title", "model step 1")
        assert page.locator("main script, main img").count() == 0
        assert page.evaluate("window.pwned") is None

    assert all(url.startswith(cluster.url) for url in in_browser(visit))


def test_it_asks_for_a_token_and_says_when_the_buffer_is_gone(cluster):
    cluster.configure()
    cluster.start_buffer(token="writer", read_token="reader")

    def visit(page):
        page.goto(cluster.url)
        page.fill("#token", "reader")
        page.press("#token", "Enter")
        expect(page.locator("#run")).to_have_text(cluster.run)
        cluster.buffers.pop().stop()
        expect(page.locator("#problem")).to_contain_text("does not answer")

    in_browser(visit)
