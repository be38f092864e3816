"""Columns and turn rewards from judges, advantages for each token, and several sequences."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

import rolloutd
from rolloutd.config.task import Judge
from rolloutd.core.columns import unpack_columns
from rolloutd.plugins.judges import own
from rolloutd.plugins.judges.base import Place
from rolloutd.plugins.judges.registry import assemble
from rolloutd.plugins.judges.results import BadResult, read_score
from rolloutd.v1 import rollout_pb2 as pb
from tests.plugins.test_judges import named
from tests.project.test_docs import blocks
from tests.support.cluster import rollouts_of, task

QUESTION = [{"role": "user", "content": "Q"}]
OWN_PROMPT = [{"role": "system", "content": "S"}, *QUESTION]
TURNS = [
    {"role": role, "content": "x"}
    for role in ("assistant", "user", "assistant", "user", "assistant")
]


def several(reward=None, **fields):
    """Two turns with a reply between them, and then a third after a prompt of its own."""
    sequences = [
        rolloutd.Sequence(
            response_ids=[3, 4, 5], logprobs=[-1, 0, -2], response_model_steps=[0, -1, 0]
        ),
        rolloutd.Sequence(prompt_ids=[6], response_ids=[7, 8], logprobs=[-3, -4], model_step=0),
    ]
    return rolloutd.Rollout(sequences=sequences, reward=reward, **fields)


def group_of(*rollouts):
    return rolloutd.Group(prompt_ids=[1, 2], messages=QUESTION, rollouts=list(rollouts))


def judged(judge, rollout=None, **functions):
    def build_leaf(leaf, place, _):
        return own.build(functions[leaf.name], leaf, place)

    scorer = assemble(Judge.model_validate(judge), build_leaf, Place())
    return asyncio.run(scorer.score(group_of(rollout or several())))[0]


def arrays(score, name):
    columns = map(pb.Column.FromString, score.columns[name])
    return [unpack_columns([column])[name].tolist() for column in columns]


def test_weighted_counts_all_sequences_sums_turn_rewards_and_keeps_columns():
    parts = {"a": {"judge": "a"}, "b": {"judge": "b", "weight": 0.5}}
    judge = named("weighted", parts=parts, length_penalty={"to_tokens": 8})
    values = {"columns": {"value": [[1, 2, 3], np.array([4, 5])]}}

    def a(context):
        return {"turn_rewards": [1, 0, 1]} | values

    score = judged(judge, a=a, b=lambda _: {"reward": 4, "turn_rewards": np.array([0, 1, 2])})

    assert (score.reward, score.parts["length_penalty"]) == (2 + 2 - 0.5, 0.5)
    assert score.notes["turn_rewards"] == [1, 0.5, 2]
    assert arrays(score, "value") == [[1, 2, 3], [4, 5]]
    with pytest.raises(BadResult, match="two parts that give the column 'value'"):
        judged(judge, a=a, b=a)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"turn_rewards": [1, 2]}, "for each of 3 turns"),
        ({"turn_rewards": [1, 2, float("nan")]}, "finite number"),
        ({"turn_rewards": ["1", "2", "3"]}, "finite number"),
        ({"columns": {"c": [1, 2, 3, 4, 5]}}, r"of the lengths \[3, 2\]"),
        ({"columns": {"c": [[1, 2, 3], [4, float("nan")]]}}, "holds NaN"),
        ({"columns": {"c": [[1, 2, 3], ["a", "b"]]}}, "must be an array of"),
        ({"columns": {"": [[1, 2, 3], [4, 5]]}}, "a name of its own"),
        ({"columns": {"taken": [[1, 2, 3], [4, 5]]}}, "has the column 'taken' already"),
    ],
)
def test_a_result_that_does_not_fit_the_rollout_is_a_failure(result, cause):
    (rollout := several()).sequences[1].columns["taken"] = np.zeros(2)

    with pytest.raises(BadResult, match=cause):
        read_score({"reward": 1} | result, rollout)


@pytest.mark.parametrize("columns", [["name", "age"], {"name": "TEXT"}, {"t": ["a"], "u": []}])
def test_other_things_under_those_names_are_notes_and_parts(columns):
    score = read_score({"reward": 1, "columns": columns, "turn_rewards": 2}, several())

    assert (score.notes, score.parts) == ({"columns": columns}, {"turn_rewards": 2})


@pytest.mark.parametrize("prompt", [QUESTION, OWN_PROMPT])
def test_functions_of_other_trainers_get_all_sequences(prompt):
    def slime(args, sample):
        names = "tokens", "response_length", "loss_mask", "rollout_log_probs"
        return {"reward": 0, "saw": [getattr(sample, name) for name in names]}

    def trl(completions, completion_ids, log_extra, **_):
        log_extra("saw", [[*completions, *completion_ids]])
        return [0]

    def verl(data_source, solution_str, ground_truth, extra_info):
        return {"score": 0, "saw": [extra_info["num_turns"]]}

    saw = [
        judged("f", several(messages=prompt + TURNS), f=function).notes["saw"]
        for function in (slime, trl, verl)
    ]

    assert saw == [
        [[1, 2, 3, 4, 5, 7, 8], 5, [1, 0, 1, 1, 1], [-1, 0, -2, -3, -4]],
        [TURNS, [3, 4, 5, 7, 8]],
        [6],
    ]


def batch_of(*rollouts):
    fields = dict.fromkeys(["train_step", "model_step", "replayed", "short", "trainable_tokens"], 0)
    return rolloutd.Batch(groups=[group_of(*rollouts)], stats=None, **fields)


def test_advantages_may_be_numbers_or_arrays_and_are_0_where_nothing_is_trained():
    plain = rolloutd.Rollout(response_ids=[3, 4], logprobs=[0, 0], model_step=0)
    batch = batch_of(several(), several(), plain, replace(plain), replace(plain))
    given = [[[1, np.nan, 2], np.array([3, 4])], 5, [6, 7], [[8, 9]], np.array([0.5])]

    packed = batch.packed(advantages=lambda _: given)

    assert packed.advantages[packed.loss_mask == 1].tolist() == [
        *(1, 2, 3, 4, 5, 5, 5, 5, 6, 7, 8, 9, 0.5, 0.5)
    ]
    assert not packed.advantages[packed.loss_mask == 0].any()


@pytest.mark.parametrize(
    "given", [[1, 2], [[1, 2, 3]], [[1, 2, 3], [4]], [[1, 2, 3], [4, np.inf]], [np.eye(3), [4, 5]]]
)
def test_advantages_that_do_not_fit_are_refused(given):
    with pytest.raises(rolloutd.InvalidRequest, match="an advantage"):
        batch_of(several()).padded(advantages=lambda _: [given])


def test_reverse_kl_is_the_teachers_logprob_less_the_samplers():
    batch = batch_of(rollout := several())
    with pytest.raises(rolloutd.InvalidRequest, match="give its task a teacher"):
        batch.padded(advantages="reverse_kl")
    for sequence, teacher in zip(rollout.sequences, ([-2, -9, -1], [-3, -0.5]), strict=True):
        sequence.columns["teacher_logprobs"] = np.float32(teacher)

    (part,) = batch.micro_batches(99, packed=True, advantages="reverse_kl")

    assert part.advantages.tolist() == [[0, 0, -1, 0, 1, 0, 0, 3.5]]


JUDGE = """
import numpy as np

def judge(context):
    rollout = context.rollout
    ids = np.stack([rollout.response_ids] * 2, axis=1)
    columns = {name: ids for name in context.options["names"]}
    return {"turn_rewards": [0.1 * (n + 1) for n in range(len(rollout.turns))], "columns": columns}
"""


def test_they_reach_the_trainer_and_go_when_the_judge_changes(cluster):
    (cluster.folder / "fine.py").write_text(JUDGE)
    example = {"np": np, "rolloutd": rolloutd}
    exec(next(one for one in blocks("docs/training.md", "python") if "with_turns" in one), example)

    def judged_by(*names):
        agent = named("multi_turn", environment="plugins:says_again", turns=2)
        return task(agent=agent, judge=named("fine:judge", names=names))

    cluster.start(judged_by("old"), max_staleness=None)
    batch = cluster.batch(1)
    tensors = batch.padded(advantages=example["with_turns"])

    assert {tuple(rollout.turn_rewards) for rollout in rollouts_of(batch)} == {(0.1, 0.2)}
    assert rollouts_of(batch)[0].reward == pytest.approx(0.3)
    assert tensors.advantages == pytest.approx(0.1 * (tensors.turn_ids + 1))
    trained = tensors.loss_mask == 1
    assert (tensors.input_ids[trained] == tensors.columns["old"][trained].T).all()

    cluster.ready_groups(2, 2)
    cluster.restart(judged_by("new"), max_staleness=None)
    cluster.client.accept_changes()

    assert set(cluster.batch(2).padded().columns) == {"new"}
