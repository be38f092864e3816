"""The dashboard, in headless Chromium."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

import rolloutd
from rolloutd.model.files import load_model_files
from tests.support import vision
from tests.support.browser import ATTACK, has_no_markup, in_browser
from tests.support.cluster import Cluster, outside_group, questions, task

pytestmark = pytest.mark.browser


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
        expect(page.locator("#first-call")).to_contain_text(f'Client("{cluster.address}")')
        call = cluster.batch_later(1)
        expect(page.locator("#waiting")).to_contain_text("Batch 1 waits for a worker")

        cluster.start_inference(cluster.add_simulator())
        call.result()
        cluster.update(1)
        reward = cluster.step(2).stats.reward_mean
        expect(page.locator("#workers .state-ready")).to_be_visible()
        expect(page.locator("#charts canvas")).to_have_count(12)
        expect(page.locator(".u-legend").first).to_contain_text(str(int(reward)))

        group = outside_group(rollouts=[attack] * 2, label=ATTACK)
        (group_id,) = buffer.put_groups([group]).group_ids
        page.click("#tab-groups")
        page.fill("[name=where]", f'{{"{ATTACK[:8]}": 1}}')
        page.press("[name=where]", "Enter")
        expect(page.locator("#groups-problem")).to_contain_text("unknown field '<script>'")
        page.fill("[name=where]", f'{{"group_id": {group_id}}}')
        page.press("[name=where]", "Enter")
        expect(page.locator("#group-pages .found")).to_have_text("1 to 1 of 1")
        page.click("#groups td a")
        page.get_by_role("link", name="Tokens", exact=True).click()

        expect(page.locator("#group .tokens").last).to_have_text(ATTACK)
        expect(page.locator("#group pre .sampled").first).to_have_text(ATTACK[:10])
        expect(page.locator("#group pre .sampled").last).to_have_attribute("title", "model step 1")
        assert has_no_markup(page)

        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/v1/status", exact=True)).to_be_visible()

    assert all(url.startswith((cluster.url, "data:")) for url in in_browser(visit))


def test_each_task_has_its_lines_and_a_steps_worst_group_has_an_address(cluster):
    low = {"name": "plugins:constant", "options": {"value": 0.09}}
    cluster.start(task("long", judge="plugins:length"), task("low", judge=low), retain_batches=1)
    groups = cluster.step(1, size=6).groups
    worst = [str(group.group_id) for group in groups if group.task_name == "low"]
    rows, pane = "#groups tbody tr", "#group"

    def visit(page):
        page.goto(cluster.url)
        chart = page.locator("#charts").get_by_label("Reward", exact=True)
        expect(chart).to_contain_text(re.compile(r"long[\d.]+low0.09"))
        chart.locator(".u-over").click()
        expect(page.locator(rows)).to_have_count(6)
        expect(page.locator(rows).first).to_contain_text("0.09")
        page.get_by_role("link", name="reward_mean").click()
        expect(page.locator(rows).last).to_contain_text("0.09")

        link = page.locator(f"{rows} a").last
        assert link.inner_text() in worst
        link.focus()
        page.keyboard.press("Enter")
        expect(page.locator(pane)).to_be_focused()
        page.reload()
        expect(page.locator(f"{pane} [data-role=assistant]")).to_have_count(2)
        page.get_by_role("link", name="Fill the page").click()
        expect(page.locator("#groups")).to_be_hidden()
        page.go_back()

        page.set_viewport_size({"width": 390, "height": 500})
        page.locator(f"{rows} a").first.click()
        expect(page.locator(f"{pane} .facts")).to_contain_text("long")
        expect(page.locator(f"{pane} h2")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.locator(rows).first.hover()
        expect(page.locator("#following")).to_contain_text("has stopped")
        page.mouse.move(0, 0)
        cluster.step(2, size=6)
        expect(page.locator("#groups")).to_contain_text("batch 1 may have gone")
        page.reload()
        expect(page.locator(pane)).to_contain_text("retain_batches")

    in_browser(visit)


def test_it_charts_evaluations_by_source_and_leads_from_the_hardest_prompt_to_its_groups(cluster):
    judged = {"judge": {"name": "plugins:wins_by_row", "scope": "group"}}
    rows = [row | {"data_source": ATTACK if n else "easy"} for n, row in enumerate(questions(2))]
    held_out = task("held-out", rows=rows, every_model_steps=1, **judged)
    sums = task(rows=[*questions(3), {"question": "Long " * 99}], **judged)
    sums["dataset"]["max_prompt_tokens"] = 99
    buffer = cluster.start(sums, eval_tasks=[held_out])
    cluster.step(1, size=3)
    cluster.batch(2, size=4)

    def visit(page):
        page.goto(cluster.url)
        chart = page.get_by_label("Accuracy on held-out")
        expect(chart).to_contain_text(f"model step1all25%{ATTACK}50%easy0%")
        cluster.update(2)
        expect(chart).to_contain_text("model step2")
        names = page.locator("#tasks th").all_inner_texts()
        counts = dict(zip(names, page.locator("#tasks td").all_inner_texts(), strict=True))
        shown = [counts[name] for name in ("epoch", "prompts drawn", "groups delivered", "skipped")]
        assert shown == ["2", "7", "7", "2"]

        buffer.add_prompts("sums", [{"question": ATTACK}])
        page.click("#tab-prompts")
        texts = page.locator("#prompts .prompt")
        expect(texts).to_contain_text(["What is 0", "What is 1", "What is 2", "Long", ATTACK])
        expect(page.locator("#prompts .history").first.locator("i")).to_have_count(3)
        page.get_by_role("link", name="Easiest").click()
        page.reload()
        expect(texts.first).to_have_text("What is 2 + 1?")
        assert has_no_markup(page)
        page.locator("#prompts td a").first.click()
        expect(page.locator("[name=row]")).to_have_value("2")
        expect(page.locator("#groups tbody tr")).to_have_count(2)

    in_browser(visit)


def test_a_rollout_is_a_conversation_with_its_calls_notes_and_sequences(cluster):
    agent = {"name": "tool", "options": {"tools": ["plugins:add"]}}
    sums = task(agent=agent, judge="plugins:notes", sampling={"max_tokens": 500})
    buffer = cluster.start(sums)
    call = '<tool_call>{"name": "add", "arguments": {"a": 20, "b": 22}}</tool_call>'
    cluster.simulator.script([call], ["It is 42"])
    (group,) = cluster.batch(1, size=1).groups

    def sequence(text, **fields):
        ids = cluster.model.tokenizer.encode(text, add_special_tokens=False)
        return rolloutd.Sequence(response_ids=ids, logprobs=[-1] * len(ids), model_step=0, **fields)

    summary = cluster.model.tokenizer.encode("A summary", add_special_tokens=False)
    both = rolloutd.Rollout(sequences=[sequence("First"), sequence("Second", prompt_ids=summary)])
    (put_id,) = buffer.put_groups([outside_group(rollouts=[both] * 2)]).group_ids

    def visit(page):
        page.goto(f"{cluster.url}/#view=groups&group={group.group_id}")
        rollout = page.locator(".rollout").first
        expect(rollout.locator("summary").first).to_contain_text("2 turns")
        expect(rollout.locator(".call")).to_contain_text(re.compile(r'add\(\{\s+"a": 20'))
        expect(rollout.locator(".message .content")).to_have_text(["42", "It is 42"])
        expect(rollout.locator(".notes").first).to_contain_text("The judge's notes")

        page.goto(f"{cluster.url}/#view=groups&group={put_id}")
        expect(rollout.locator("summary").first).to_contain_text("2 sequences")
        expect(rollout.locator(".message pre:visible")).to_have_text(
            ["First", "A summary", "Second"]
        )

    in_browser(visit)


@pytest.fixture
def seeing_cluster(loop, tmp_path, tmp_path_factory, redis_url, model_dir):
    folder = vision.write_smolvlm(tmp_path_factory.mktemp("seeing"), model_dir)
    model = load_model_files(str(folder))
    with contextlib.closing(Cluster(loop, tmp_path, redis_url, folder, model)) as cluster:
        yield cluster


def test_a_group_shows_the_images_of_its_prompt_and_of_its_replies(seeing_cluster):
    cluster, asked = seeing_cluster, vision.uri(vision.picture(0, (24, 32)))
    showing = {"environment": "tests.support.vision:shows_a_picture"}
    spec = {"agent": {"name": "multi_turn", "options": showing}, "sampling": {"max_tokens": 500}}
    cluster.start(task(rows=[{"question": "What is this?", "image": asked}], group_size=1, **spec))
    (group,) = cluster.batch(1, size=1).groups
    replied = [vision.uri(vision.picture(turn, (32, 12))) for turn in (1, 2)]

    def visit(page):
        page.goto(f"{cluster.url}/#view=groups&group={group.group_id}")
        images = page.locator("#group img")
        expect(images).to_have_count(3)
        for image, uri, width in zip(images.all(), [asked, *replied], [24, 32, 32], strict=True):
            expect(image).to_be_visible()
            expect(image).to_have_attribute("src", uri)
            expect(image).to_have_js_property("naturalWidth", width)  # The browser has decoded it.

    in_browser(visit)


def test_trouble_is_readable_and_says_what_to_do(cluster):
    buffer = cluster.start(task(judge="plugins:raises"), max_rejected_streak=2)
    with pytest.raises(rolloutd.Stalled):
        cluster.batch(1)

    def visit(page):
        page.goto(cluster.url)
        troubles, error = page.locator("#banner.trouble #troubles"), page.locator("#tasks .problem")
        expect(troubles).to_contain_text("Task sums is suspended")
        assert error.bounding_box()["width"] > 1000
        error.select_text()
        buffer.pause_produce()
        expect(troubles).to_contain_text("continue_produce()")
        assert "the reward server is on fire" in page.evaluate("String(getSelection())")
        buffer.continue_produce()

        page.click("#tasks a[href*='status=failed']")
        expect(page.locator("#group-filters [name=status]")).to_have_value("failed")
        page.locator("#groups td a").first.click()
        expect(page.locator("#group .head + .group-error")).to_contain_text("on fire")
        with pytest.raises(rolloutd.WeightsRejected):
            buffer.start(0, cluster.folder / "nowhere")
        expect(troubles).to_contain_text(re.compile("The last weight update failed.*nowhere"))
        cluster.services.pop().stop()
        page.reload()
        expect(troubles).to_contain_text("1 worker left the run")

    in_browser(visit)


def test_it_asks_for_a_token_and_says_when_the_buffer_is_frozen_or_gone(cluster):
    cluster.configure()
    cluster.start_buffer(token="writer", read_token="reader")

    def sign_in(page, token):
        page.fill("#token", token)
        page.press("#token", "Enter")

    def visit(page):
        page.set_viewport_size({"width": 390, "height": 300})
        page.goto(cluster.url)
        problem = page.locator("#problem")
        sign_in(page, "\u201creader\u201d")
        expect(problem).to_have_text("The token is wrong.")
        page.reload()
        sign_in(page, "reader")
        expect(page.locator("#run")).to_have_text(cluster.run)
        page.click("#sign-out")
        sign_in(page, "reader")
        expect(page.locator("#first-call")).to_be_visible()

        page.locator("#workers").scroll_into_view_if_needed()
        unanswered = []
        page.route("**/v1/status*", lambda route: unanswered.append(route))
        expect(problem).to_contain_text("does not answer")
        expect(problem).to_be_in_viewport()
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        page.unroute_all()
        expect(problem).to_be_hidden()
        cluster.buffers.pop().stop()
        expect(problem).to_contain_text("The figures are from")

    in_browser(visit)
