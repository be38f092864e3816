"""All that the model wrote in a rollout: its reasoning and calls too, but no reply to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.core.packing import NOT_SAMPLED
from rolloutd.core.sandbox import NO_SANDBOX, Sandbox
from rolloutd.plugins.judges.base import BadResult
from rolloutd.sandbox.remote import borrowed


@dataclass(kw_only=True, eq=False)
class GroupToJudge(Group):
    """A group with what only the judge's caller knows: the model's own words, and the folders.

    Cutting the replies out of a response takes a tokenizer, which a judge does not have.
    """

    sampled_texts: dict[int, str] = field(repr=False)  # By rollout id, for those with a reply.
    workdirs: Mapping[int, str] = field(default_factory=dict, repr=False)  # By rollout id.
    sandboxes: Mapping[int, str] = field(default_factory=dict, repr=False)  # Their addresses.


def workdir_of(rollout: Rollout, group: Group) -> Path | None:
    path = group.workdirs.get(rollout.rollout_id) if isinstance(group, GroupToJudge) else None
    return Path(path) if path else None


def sandbox_of(rollout: Rollout, group: Group) -> Sandbox:
    address = group.sandboxes.get(rollout.rollout_id) if isinstance(group, GroupToJudge) else None
    return borrowed(address) if address else NO_SANDBOX


def has_replies(rollout: Rollout) -> bool:
    return any(NOT_SAMPLED in one.response_model_steps for one in rollout.sequences)


def joined(rollout: Rollout, array: str) -> list[Any]:
    """One of the per-token arrays, through all sequences, as `rollout.response` has their text."""
    return [entry for one in rollout.sequences for entry in getattr(one, array).tolist()]


def sampled_text(rollout: Rollout, group: Group) -> str:
    if not has_replies(rollout):
        return rollout.response
    if not isinstance(group, GroupToJudge):
        raise BadResult("cannot tell the model's words from the replies to them")
    return group.sampled_texts[rollout.rollout_id]
