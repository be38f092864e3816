"""The dashboard shows all that there is, and nothing that misleads."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

import rolloutd
from tests.support.browser import ATTACK, PHONE, chart, has_no_markup, in_browser
from tests.support.cluster import outside_group, questions, task

pytestmark = pytest.mark.browser

COMPACTS = """
import json, os, urllib.request

def ask(*texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "m", "messages": messages}).encode(),
        {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
    )
    request.add_header("Content-Type", "application/json")
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

ask("Make a plan", ask("Make a plan"), "Go on")
ask("You are a helper")
ask("A summary so far")
"""


def test_a_prompt_shows_its_label_opens_in_full_and_is_retired_only_with_the_full_token(cluster):
    long = {"question": "Long " * 150 + "tail", "answer": ATTACK, "topic": "geometry"}
    cluster.configure(task(rows=[long, *questions(2)]))
    cluster.start_buffer(token="writer", read_token="reader")
    cluster.until_leading()

    def sign_in(page, token):
        page.fill("#token", token)
        page.press("#token", "Enter")

    def retired():
        listed = cluster.http("GET", "/v1/prompts", Authorization="Bearer reader")[1]["prompts"]
        return [prompt["row"] for prompt in listed if prompt["retired"]]

    def visit(page):
        page.goto(f"{cluster.url}/#view=prompts&order=row")
        sign_in(page, "reader")
        expect(page.locator("#prompts .label").first).to_have_text(ATTACK)
        page.locator(".prompt").first.click()
        expect(page.locator(".whole .content")).to_have_text(long["question"])
        expect(page.locator(".whole")).to_contain_text("topicgeometry")
        assert has_no_markup(page)

        page.get_by_label("Retire row 1").click()
        expect(page.locator("#retire-problem")).to_contain_text("token")
        assert retired() == []
        page.click("#sign-out")
        sign_in(page, "writer")
        page.get_by_label("Retire row 1").click()
        expect(page.get_by_label("Restore row 1")).to_be_visible()
        assert retired() == [1]
        page.get_by_label("Restore row 1").click()
        expect(page.get_by_label("Retire row 1")).to_be_visible()
        assert retired() == []

    in_browser(visit)
    assert cluster.http("GET", "/v1/prompts/3", Authorization="Bearer reader")[0] == 404


def test_an_evaluation_shows_its_failed_rows_and_a_graded_score(cluster):
    (cluster.folder / "only_first.py").write_text("def judge(c): return 1 / (c.group.row == 0)")
    graded = {"name": "plugins:constant", "options": {"value": 0.4}}
    evaluated = [
        task("broken", rows=8, judge="only_first:judge"),
        task("graded", rows=2, judge=graded),
    ]
    buffer = cluster.start(eval_tasks=evaluated)
    buffer.evaluate("broken")
    buffer.evaluate("graded")

    def visit(page):
        page.goto(cluster.url)
        expect(chart(page, "Accuracy on broken")).to_contain_text("all12.5%7 of 8 rows had no")
        expect(chart(page, "Reward on graded")).to_contain_text("all0.4")
        expect(chart(page, "Accuracy on graded")).to_have_count(0)
        page.click("#tab-evaluations")
        expect(page.locator("#evaluation-charts canvas")).to_have_count(6)
        expect(chart(page, "Rows with no result on broken")).to_contain_text("87.5%")
        expect(chart(page, "pass@k on broken")).to_contain_text("k = 212.5%")
        expect(page.locator("#evaluations")).to_contain_text("7 failed")

    in_browser(visit)


def test_a_task_that_misses_batches_has_a_line_and_each_task_has_its_failures(cluster):
    (cluster.folder / "busy").touch()
    (cluster.folder / "parts.py").write_text("def judge(c): return {'reward': 0.5, 'style': 0.25}")
    flaky = task("flaky", judge="plugins:fails_on_odd_rows_while_flagged", weight=5)
    cluster.start(flaky, task("rare", judge="parts:judge", sampling={"max_tokens": 2}))
    batches = [cluster.step(step) for step in range(1, 8)]
    assert sum(bool(batch.stats.task_batch_sizes.get("rare")) for batch in batches) == 2
    # The share of the canvas's columns that have any orange, which is the second line's colour.
    covered = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const columns = new Set();
        for (let at = 0; at < data.length; at += 4)
            if (data[at] > 200 && data[at + 2] < 100) columns.add((at / 4) % canvas.width);
        return columns.size / canvas.width;
    }"""

    def visit(page):
        page.goto(cluster.url)
        expect(chart(page, "Reward")).to_contain_text("flaky1rare0.5")
        assert chart(page, "Reward").locator("canvas").evaluate(covered) > 0.25
        expect(chart(page, "Share of rollouts failed")).to_contain_text(re.compile("flaky[1-9]"))
        expect(chart(page, "Reward part: style")).to_contain_text("rare0.25")
        expect(chart(page, "Share of answers cut off")).to_contain_text("flaky0%rare100%")
        expect(chart(page, "Share of groups with equal rewards")).to_contain_text("flaky100%")

    in_browser(visit)


def test_a_conversation_has_the_turns_before_a_compaction_and_a_sub_agents(cluster):
    (cluster.folder / "compacts.py").write_text(COMPACTS)
    command = [sys.executable, "{config_dir}/compacts.py"]
    agent = {"name": "program", "options": {"command": command}}
    cluster.start(task(agent=agent, group_size=1, sampling={"max_tokens": 500}))
    cluster.simulator.script(["<think>Hm</think>First turn"], ["Second turn"])
    (group,) = cluster.batch(1, size=1).groups

    def visit(page):
        page.goto(f"{cluster.url}/#view=groups&group={group.group_id}")
        said = page.locator(".rollout > [data-role=assistant] .content")
        expect(said).to_have_text(["First turn", "Second turn", "First turn", "First turn"])
        heard = page.locator(".rollout > .message:not([data-role=assistant])")
        expect(heard).to_contain_text(["Make a plan", "Go on", "You are a helper", "A summary"])

    in_browser(visit)


def test_each_role_has_a_chart_a_reward_and_its_turns(cluster):
    buffer, arrays = cluster.start({"name": "game"}, workers=0), {"logprobs": [-1], "model_step": 0}
    rollout = rolloutd.Rollout(
        sequences=[rolloutd.Sequence(response_ids=[7], role=role, **arrays) for role in "xo"],
        role_rewards={"x": 1, "o": -1},
        metadata={"role_turns": [{"role": "referee", "content": ATTACK}]},
    )
    buffer.put_groups([rolloutd.Group(prompt_ids=[5], rollouts=[rollout])])
    cluster.batch(1, size=1)

    def visit(page):
        page.goto(cluster.url)
        expect(chart(page, "Reward of o")).to_be_visible()
        page.goto(f"{cluster.url}/#view=groups&group=1")
        expect(page.locator(".rollout > summary")).to_contain_text("o's reward -1 · x's reward 1")
        expect(page.locator(".roles [data-role=referee] .content")).to_have_text(ATTACK)
        assert has_no_markup(page)

    in_browser(visit)


def test_a_judge_that_fails_every_group_is_the_one_cause_and_a_requeue_shows_at_once(cluster):
    (cluster.folder / "busy").touch()
    (cluster.folder / "flag.py").write_text(
        "import plugins\ndef judge(c):\n"
        "    assert not (plugins.HERE / 'busy').exists(), 'on fire'\n    return 1"
    )
    cluster.start(task(rows=2, dataset={"epochs": 1}, judge="flag:judge"))
    with pytest.raises(rolloutd.DatasetExhausted):
        cluster.batch(1)

    def visit(page):
        page.goto(cluster.url)
        expect(page.locator("#banner.trouble")).to_contain_text(
            re.compile("2 of 2 failed.*on fire")
        )
        expect(page.locator("#banner")).not_to_contain_text(re.compile("has ended|held the last"))
        page.get_by_role("link", name="their groups").click()
        expect(page.locator("#groups .error")).to_contain_text(["on fire"] * 2)
        page.locator("#groups .error").first.click()
        expect(page.locator("#group h2")).to_contain_text("failed")

        (cluster.folder / "busy").unlink()
        cluster.api("POST", "groups/requeue", {"where": {"status": "failed"}, "confirm": True})
        cluster.batch(1)
        expect(page.locator("#group h2")).to_contain_text("archived")

    in_browser(visit)


def test_a_group_folds_what_is_long_and_gives_each_model_step_its_own_colour(cluster):
    buffer = cluster.start(strategy="async", max_staleness=None, workers=1)
    buffer.start(12, cluster.checkpoint(12))
    rollout = rolloutd.Rollout(
        response_ids=[70] * 13, logprobs=[-1] * 13, response_model_steps=list(range(13))
    )
    label = {"tests": "assert f(1) == 2\n" * 500}
    group = outside_group(
        prompt_ids=[70, *[0] * 300, 70], rollouts=[rollout] * 2, label=label, metadata={"level": 7}
    )
    (group_id,) = buffer.put_groups([group]).group_ids

    def visit(page):
        page.goto(f"{cluster.url}/#view=groups&group={group_id}&as=tokens")
        expect(page.locator(".of-row")).to_contain_text("level7")
        assert page.locator(".of-row").bounding_box()["height"] < 200
        page.locator(".fold summary").click()
        assert json.loads(page.locator(".fold > pre").inner_text()) == label
        assert page.locator("#group").inner_text().count("<pad>") == 1
        page.get_by_text("<pad> \u00d7 300").click()
        assert page.locator("#group").inner_text().count("<pad>") == 301
        colour = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        assert len(set(page.locator(".key .sampled").evaluate_all(colour))) == 13

    in_browser(visit)


@pytest.mark.parametrize(("view", "order"), [("groups", "attempts"), ("prompts", "last_step")])
def test_a_list_keeps_the_focus_and_its_sorted_column_and_shows_no_old_rows(cluster, view, order):
    cluster.start(task(rows=25, group_size=1))
    cluster.batch(1, size=25)

    def visit(page):
        page.set_viewport_size(PHONE)
        page.goto(f"{cluster.url}/#view={view}&order={order}")
        cells = page.locator(f"#{view} td.sorted")
        expect(cells).to_have_count(20)
        expect(cells.first).to_be_in_viewport(ratio=0.95)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        turn = page.get_by_role("link", name="Next")
        turn.press("Enter")
        expect(cells).to_have_count(5)
        expect(turn).to_be_focused()

        unanswered = []
        page.route(f"**/v1/{view}?*", lambda route: unanswered.append(route))
        page.get_by_role("link", name=order).press("Enter")
        expect(page.locator(f"#{view} tbody")).to_have_text("Loading…")
        expect(page.get_by_role("link", name=order)).to_be_focused()
        page.unroute_all()

    in_browser(visit)
