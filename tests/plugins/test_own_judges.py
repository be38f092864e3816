"""The user's own judges: their notes, whole groups, and functions written for other trainers."""

import asyncio
import textwrap

import pytest

import rolloutd
from rolloutd.config.task import Judge
from rolloutd.plugins.judges.registry import build_judge
from rolloutd.plugins.judges.results import BadResult, read_score
from tests.plugins.test_judges import named
from tests.support.cluster import rollouts_of, rows_of, task
from tests.support.loop import until


def test_a_group_that_is_partly_generated_again_has_all_its_rewards_from_one_call(cluster):
    judge = {"name": "plugins:numbers_its_calls", "scope": "group"}
    production = {"over_sample_threshold": 2, "max_staleness": 1, "tail_batch_trigger_size": 1}
    cluster.start(task(judge=judge), strategy="async", **production)
    simulator = cluster.simulator
    simulator.faults(hold_all_at=0)
    call = cluster.batch_later(1, size=1)
    simulator.until_held(6)
    for row in 0, 1:  # In each, one rollout will be a step older than the other.
        simulator.release(row, limit=1)
    simulator.release(2)
    call.result()
    cluster.update(1)
    cluster.leave_request(2, size=2)
    simulator.until_held(10)
    for count, row in enumerate((0, 1), start=1):
        simulator.release(row)
        cluster.until_counts(completed=count)
    assert rows_of(cluster.step(2, size=1)) == [0]
    assert cluster.client.status().counts["expired"] == 1

    call = cluster.batch_later(3, size=1)
    until(lambda: simulator.release(1) or call.done())

    (group,) = call.result().groups
    assert (group.row, [r.response_model_steps[0] for r in group.rollouts]) in [
        (1, [1, 2]),
        (1, [2, 1]),
    ]
    assert [(r.reward, r.metadata) for r in group.rollouts] == [(2, {}), (2, {})]
    assert call.result().stats.produced_samples == 1


def test_notes_are_delivered_as_json(cluster):
    cluster.start(task(judge="plugins:notes"))

    assert rollouts_of(cluster.batch(1))[0].metadata["judge"] == {
        "list": [1, "a"],
        "dict": {"k": [None]},
        "array": list(range(5000)),
    }


@pytest.mark.parametrize(
    ("note", "cause"),
    [
        (iter([1]), "convert the list_iterator"),
        ({(1, 2): 3}, "not JSON"),
        ([10**30], "not JSON"),
        ("\ud800", "not JSON"),
        (["x" * 2**20], "the limit is 1048576"),
    ],
    ids=["iterator", "key", "integer", "surrogate", "size"],
)
def test_a_note_that_cannot_be_stored_whole_is_an_error(note, cause):
    with pytest.raises(BadResult, match=cause):
        read_score({"reward": 1, "note": note}, None)


@pytest.fixture
def write(cluster):
    def write(source):
        (cluster.folder / "rewards.py").write_text(textwrap.dedent(source))

    return write


@pytest.mark.parametrize(("replies", "turns"), [(0, 2), (2, 6)])
def test_a_verl_function_gets_the_number_of_turns(cluster, write, replies, turns):
    write("""
        def compute_score(data_source, solution_str, ground_truth, extra_info):
            return extra_info["num_turns"]
    """)
    agent = named("multi_turn", environment="plugins:says_again", turns=replies + 1)
    cluster.start(task(agent=agent, judge="rewards:compute_score"))
    cluster.simulator.script(["Hi"])

    assert rollouts_of(cluster.batch(1, size=1))[0].reward == turns


def test_a_trl_function_gets_lists_of_the_group_and_the_rows_columns(cluster, write):
    write("""
        def reward(prompts, completions, answer, level, log_extra, scale, **kwargs):
            log_extra("seen", [[p[0]["content"], c] for p, c in zip(prompts, completions)])
            assert len(kwargs["completion_ids"]) == len(completions) == 2
            right = [a == c[0]["content"] for c, a in zip(completions, answer)]
            return [scale * n * one for n, one in zip(level, right)]
    """)
    rows = [{"question": "Q", "answer": "noon", "level": 3}]
    cluster.start(task(rows=rows, judge=named("rewards:reward", scale=2)))
    cluster.simulator.script(["noon"])

    rollouts = rollouts_of(cluster.batch(1, size=1))

    assert [rollout.reward for rollout in rollouts] == [6, 6]
    assert rollouts[0].metadata["judge"] == {
        "seen": ["Q", [{"role": "assistant", "content": "noon"}]]
    }


@pytest.mark.slow
def test_the_rewards_that_come_with_trl_run(cluster):
    parts = {
        "right": {"judge": "trl.rewards:accuracy_reward"},
        "form": {"judge": "trl.rewards:think_format_reward"},
    }
    rows = [{"problem": "Q", "solution": "$2\\sqrt{3}$"}]
    judge = named("weighted", parts=parts)
    cluster.start(
        task(rows=rows, judge=judge), inference={"judge_timeout_s": 120}, stall_timeout_s=120
    )
    cluster.simulator.script(["<think>Hm.</think>$\\boxed{\\sqrt{12}}$"])

    assert rollouts_of(cluster.batch(1, size=1))[0].reward_parts == {"right": 1, "form": 1}


def test_a_slime_function_gets_its_args_and_sample(cluster, write):
    write("""
        async def reward(args, sample, **kwargs):
            assert sample.response_length == len(sample.loss_mask) < len(sample.tokens)
            assert sample.status.value == "completed"
            return args.scale * sample.metadata["level"] * (sample.response == sample.label)
    """)
    rows = [{"prompt": "Q", "label": "noon", "metadata": {"level": 3}}]
    cluster.start(task(rows=rows, judge=named("rewards:reward", scale=2)))
    cluster.simulator.script(["noon"])

    assert [rollout.reward for rollout in rollouts_of(cluster.batch(1, size=1))] == [6, 6]


def rewards(folder, source, judge="rewards:f"):
    (folder / "rewards.py").write_text(source)
    rollouts = [
        rolloutd.Rollout(response=text, response_ids=[1], logprobs=[0], model_step=0)
        for text in ("a", "bb")
    ]
    group = rolloutd.Group(prompt_ids=[1], rollouts=rollouts, label="a")
    scores = asyncio.run(build_judge(Judge.model_validate(judge), folder).score(group))
    return [score.reward for score in scores]


@pytest.mark.parametrize(
    "source",
    [
        "def f(context): return len(context.rollout.response)",
        "def f(text, label): return len(text)",
        "def f(solution_str, **kwargs): return len(solution_str)",
        "def f(source, text, label): return len(text)",
        "def f(completions, **kwargs): return map(len, completions)",
        "import numpy\ndef f(completions, **kwargs): return numpy.array([1, 2])",
        "def f(args, samples): return [len(sample.response) for sample in samples]",
    ],
)
def test_a_functions_parameters_say_how_it_is_called(tmp_path, source):
    assert rewards(tmp_path, source) == [1, 2]


def test_none_from_a_trl_function_leaves_it_out_of_a_sum_and_is_no_reward_alone(tmp_path):
    source = "def f(completions, **kwargs): return [None, 5]"
    judge = named("weighted", parts={"own": {"judge": "rewards:f"}, "word": {"judge": "exact"}})

    assert rewards(tmp_path, source, judge) == [1, 5]
    with pytest.raises(BadResult, match="not a finite number"):
        rewards(tmp_path, source)
    with pytest.raises(BadResult, match="none of its parts gave a reward"):
        rewards(tmp_path, source, named("weighted", parts={"own": {"judge": "rewards:f"}}))
