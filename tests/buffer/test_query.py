"""The query language, in the live run and in a checkpoint."""

import asyncio
import json
import operator

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rolloutd
from rolloutd.buffer.checkpoints.tables import TableWriter
from rolloutd.buffer.query.groups import find_ids, find_in_checkpoint
from rolloutd.buffer.query.syntax import Order, parse, parse_json
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.codec import assemble
from rolloutd.v1 import rollout_pb2 as pb
from tests.support.cluster import task

NEXT_STEP = 4
ROWS = [
    {
        "group_id": 2**53 - 2 if n == 60 else n,
        "task_name": "ab"[n % 2],
        "status": list(Status)[n % 9].value,
        "staleness": n % 4,
        "reward_mean": [None, 0.0, 0.5, 1.0, -1.0][n % 5],
        "response_tokens": n % 7,
        "attempts": n % 3,
        "created_at": n / 2,
        "row": n % 8,
        "epoch": n // 20,
        "train_step": NEXT_STEP if n % 11 == 0 else None,
    }
    for n in range(1, 61)
]

NUMBERS = st.integers(-1, 7) | st.sampled_from([0.5, -0.0, 30, 2**53 - 2, 2**53 - 1, 10**30])
VALUES = dict.fromkeys(ROWS[0], NUMBERS) | {
    "task_name": st.sampled_from(["a", "b", "c", ""]),
    "status": st.sampled_from([status.value for status in Status]),
    "reward_mean": NUMBERS | st.none(),
    "train_step": NUMBERS | st.none(),
}
ORDER = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def comparisons(field):
    value = VALUES[field]
    operands = {"$eq": value, "$ne": value, "$in": st.lists(value), "$not_in": st.lists(value)}
    if field not in ("task_name", "status"):
        operands |= dict.fromkeys(ORDER, NUMBERS) | {
            "$between": st.lists(NUMBERS, min_size=2, max_size=2)
        }
    return st.one_of(value, objects(operands, 1))


def objects(choices, fewest):
    keys = st.lists(st.sampled_from(sorted(choices)), min_size=fewest, max_size=2, unique=True)
    return keys.flatmap(lambda chosen: st.fixed_dictionaries({key: choices[key] for key in chosen}))


FLAT = {field: comparisons(field) for field in VALUES}
QUERIES = st.recursive(
    objects(FLAT, 0),
    lambda inner: objects(
        {"status": FLAT["status"]} | dict.fromkeys(["$and", "$or"], st.lists(inner, max_size=3)), 1
    ),
    max_leaves=6,
)


def holds(where, row):
    def test(value, name, operand):
        if name in ORDER:
            return value is not None and ORDER[name](value, operand)
        if name == "$between":
            return value is not None and operand[0] <= value <= operand[1]
        return (value in (operand if name.endswith("in") else [operand])) == (
            name in ("$eq", "$in")
        )

    def clause(key, content):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(holds(term, row) for term in content)
        tests = content if isinstance(content, dict) else {"$eq": content}
        return all(test(row[key], name, operand) for name, operand in tests.items())

    return all(clause(key, content) for key, content in where.items())


def record_of(row):
    oldest = NEXT_STEP - 1 - row["staleness"]
    rollout = RolloutRecord(
        1,
        1,
        tokens=row["response_tokens"],
        oldest_step=oldest,
        newest_step=oldest,
        reward=row["reward_mean"],
    )
    plain = ("group_id", "task_name", "attempts", "created_at", "train_step", "row", "epoch")
    same = {key: row[key] for key in plain}
    return GroupRecord(**same, status=Status(row["status"]), prompt="p", rollouts=(rollout,))


@pytest.mark.slow
def test_the_run_and_a_checkpoint_agree_with_a_plain_evaluator(tmp_path):
    records, sizes = [record_of(row) for row in ROWS], set()
    writer = TableWriter(tmp_path)
    prompts = {r: pb.Group(row=r.row, epoch=r.epoch).SerializeToString() for r in records}
    writer.write_groups([(r, assemble(r, {"p": prompts[r]}, NEXT_STEP)) for r in records[::-1]])
    writer.close()

    @settings(
        max_examples=300,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(QUERIES)
    def agree(where):
        expected, query = [row["group_id"] for row in ROWS if holds(where, row)], parse(where)
        sizes.add(len(expected))
        assert runner.run(find_ids(held, query, Order("group_id"), NEXT_STEP)) == expected
        assert [group.group_id for group in find_in_checkpoint(tmp_path, query)] == expected

    held = {record.group_id: record for record in records[::-1]}
    with asyncio.Runner() as runner:
        agree()

    assert {0, len(ROWS)} < sizes
    assert len(sizes) > 20


async def test_a_query_that_lists_ids_looks_at_no_other_group():
    held = {1: "no record", 2: record_of(ROWS[1])}

    assert await find_ids(held, parse({"group_id": {"$in": [2, 3]}}), Order("row"), 1) == [2]


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"rewad": 1}, "unknown field 'rewad'; the choices are group_id, task_name"),
        ({"staleness": {"$like": 1}}, r"no operator '\$like'; the choices are \$eq"),
        ({"status": {"$gt": "init"}}, r"the choices are \$eq, \$ne, \$in, \$not_in$"),
        ({"status": "done"}, "unknown status 'done'; the choices are init, running"),
        ({"staleness": {}}, "has no operator"),
        ({"attempts": "1"}, "attempts takes a finite number, not '1'"),
        ({"attempts": True}, "takes a finite number"),
        ({"attempts": None}, "takes a finite number"),
        ({"attempts": 10**400}, "takes a finite number|not JSON"),
        ({"task_name": 3}, "task_name takes text"),
        ({"group_id": {"$in": 3}}, "takes a list"),
        ({"group_id": {"$between": [1]}}, "a list of two numbers"),
        ({"$or": [[]]}, "must be a JSON object"),
    ],
)
def test_a_bad_query_is_refused_with_the_choices(where, words):
    with pytest.raises(rolloutd.InvalidRequest, match=words):
        parse_json(json.dumps(where))


@pytest.mark.parametrize(
    "text",
    ['{"$and": [' * 17 + "]}" * 17, "[" * 100_000, json.dumps({"group_id": {"$in": [1] * 10_001}})],
    ids=["deep", "very deep", "long"],
)
def test_a_query_past_the_limits_is_refused(text):
    with pytest.raises(rolloutd.LimitExceeded):
        parse_json(text)


def test_the_client_pages_through_summaries_and_reads_whole_groups(cluster):
    buffer = cluster.start(task(judge="plugins:length"))
    delivered = cluster.step(1, size=5).groups

    page = buffer.query({"status": "archived"}, limit=2, offset=1)

    assert (page.total, [group.group_id for group in page.groups]) == (5, [2, 3])
    summary, (whole,) = page.groups[0], buffer.get_groups([2, 999])
    assert (summary.train_step, summary.staleness, summary.reward_mean * 2) == (
        1,
        0,
        summary.response_tokens,
    )
    assert [r.response for r in whole.rollouts] == [r.response for r in delivered[1].rollouts]
    assert (buffer.query({"$and": []}).total, buffer.query({"$or": []}).total) == (5, 0)
