"""Routes that show one group: from the run if it holds that, and otherwise from the history."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query

from rolloutd.buffer.api.rest.common import History, Model, OfBranch, RunIfAny
from rolloutd.buffer.api.rest.group_views import (
    GroupView,
    RolloutTokens,
    SequenceTokens,
    view_group,
    view_sequences,
    view_tokens,
)
from rolloutd.core.group import Rollout, read_group
from rolloutd.errors import NotFound
from rolloutd.v1 import buffer_pb2, rollout_pb2

router = APIRouter(prefix="/groups", tags=["groups"])

Id = Annotated[int, Path(ge=1, lt=2**53)]
Entry = Annotated[str, Query(description="One of its endings in the history. Unset, the last.")]
Described = tuple[buffer_pb2.GroupSummary, rollout_pb2.Group]


async def _group(
    run: RunIfAny, past: History, group_id: Id, branch: OfBranch = "", entry: Entry = ""
) -> Described:
    why = f"this branch of the history has no group {group_id}."
    if run and not (branch or entry):
        try:
            return await run.groups.read(group_id)
        except NotFound as error:
            if not past.is_kept:
                raise
            await past.catch_up()
            why = f"{error} Nor does this branch of the history have it."
    if not (found := await past.group(group_id, entry, branch)):
        raise NotFound(why)
    return found[0], rollout_pb2.Group.FromString(found[1])


Found = Annotated[Described, Depends(_group)]


async def _rollout(found: Found, rollout_id: Id) -> Rollout:
    for rollout in (group := await asyncio.to_thread(read_group, found[1])).rollouts:
        if rollout.rollout_id == rollout_id:
            return rollout
    raise NotFound(f"group {group.group_id} has no rollout {rollout_id}")


FoundRollout = Annotated[Rollout, Depends(_rollout)]


@router.get("/{group_id}")
async def get_group(found: Found, model: Model) -> GroupView:
    """The prompt, and each rollout's text by the model step that wrote it."""
    return await asyncio.to_thread(view_group, *found, model)


@router.get("/{group_id}/rollouts/{rollout_id}")
async def get_rollout(rollout: FoundRollout, model: Model) -> RolloutTokens:
    """One rollout, with its per-token arrays. Gives 409 for one whose arrays are in sequences."""
    return await asyncio.to_thread(view_tokens, rollout, model)


@router.get("/{group_id}/rollouts/{rollout_id}/sequences")
async def get_sequences(rollout: FoundRollout) -> list[SequenceTokens]:
    """The prompt and the per-token arrays of each of a rollout's sequences."""
    return await asyncio.to_thread(view_sequences, rollout)
