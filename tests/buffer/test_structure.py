"""What the import contracts cannot say about the buffer's source."""

import ast
import inspect
from functools import cache
from pathlib import Path
from typing import get_args

import pytest

from rolloutd import buffer
from rolloutd.buffer.loop.agreement import Agreement
from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.mailbox import Mailbox
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.loop.weight_sync import WeightSync
from rolloutd.buffer.state.lanes import POLICIES, Origin
from rolloutd.buffer.state.records import RunRecord, Tally, TaskRecord
from rolloutd.config.production import Production
from rolloutd.config.strategy import STRATEGIES

FIELDS = {name for record in (RunRecord, TaskRecord, Tally) for name in record.__struct_fields__}


def assigned_fields(path):
    return [
        f"{path.name}:{node.lineno}: {ast.unparse(node)}"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in FIELDS and ast.unparse(node.value) not in ("self", "app.state")
    ]


def test_only_the_rules_and_the_state_assign_the_fields_of_a_run():
    root = Path(buffer.__file__).parent
    found = {path.relative_to(root): assigned_fields(path) for path in root.rglob("*.py")}

    assert found[Path("rules/controls.py")], "the search must see an assignment"
    owners = "rules", "state", "old_formats"  # The last works on a run before its first tick.
    outside = [own for path, own in found.items() if path.parts[0] not in owners]
    assert [line for own in outside for line in own] == []


@cache
def writes(source):
    """Each attribute that is assigned or deleted, whole or by item, as its holder and its name."""
    return list(_writes(ast.parse(source)))


def _writes(tree):
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            while isinstance(node, ast.Subscript):
                node = node.value
            if isinstance(node, ast.Attribute):
                yield ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            yield ast.unparse(node.args[0]), ast.unparse(node.args[1]).strip("'")


@cache
def fields_of(owner):
    return {name for holder, name in writes(inspect.getsource(owner)) if holder == "self"}


def written_from_outside(owner, source):
    """It goes by the field's name, so it also sees a write through an alias."""
    fields = fields_of(owner)
    return [
        f"{holder}.{name}" for holder, name in writes(source) if name in fields and holder != "self"
    ]


@pytest.mark.parametrize("owner", [Scheduler, WeightSync, Agreement, Fleet, Mailbox])
def test_no_field_of_the_loop_is_written_from_outside(owner):
    root = Path(buffer.__file__).parent
    found = {path: written_from_outside(owner, path.read_text()) for path in root.rglob("*.py")}

    assert {path: own for path, own in found.items() if own} == {}


@pytest.mark.parametrize(
    "source",
    [
        "self._scheduler._evaluating = name",
        "loop = self._scheduler; other, loop.progress = 1, 2",
        "scheduler._unevaluated[name] = version",
        "scheduler._groups_ended += 1",
        "del scheduler.read_ahead[name]",
        "setattr(scheduler, 'progress', None)",
    ],
)
def test_a_write_from_outside_is_seen(source):
    assert written_from_outside(Scheduler, source)


def test_every_origin_and_every_strategy_has_a_row_in_its_table():
    assert set(POLICIES) == set(Origin)
    assert set(STRATEGIES) == set(get_args(Production.model_fields["strategy"].annotation))
