"""Calls a reward function as TRL's GRPOTrainer does: with lists, by keyword."""

from collections.abc import Callable
from itertools import dropwhile
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import BadResult, RowFormat, Score, Scorer, listed, read_score
from rolloutd.plugins.judges.parameters import Parameters
from rolloutd.plugins.judges.sampled import has_replies, joined
from rolloutd.system.aio import resolved

_LISTS = {"prompts", "completions", "completion_ids"}
_ONLY_IN_TRL = {"trainer_state", "environments"}
# The dataset reader takes the label out of its column, and does not say which that was.
_LABEL_COLUMNS = ("label", "answer", "final_answer", "ground_truth", "solution")


def fits(parameters: Parameters) -> bool:
    is_context = len(parameters.names) == 1 and parameters.names != ["completions"]
    return not is_context and bool(_LISTS.intersection(parameters.names))


def build(
    function: Callable[..., Any], parameters: Parameters, row_format: RowFormat, *, in_a_sum: bool
) -> Scorer:
    judge = parameters.judge
    possible = dict.fromkeys(set(parameters.required) - _ONLY_IN_TRL)
    rule = "a TRL reward function gets its lists, the row's columns and the judge's options"
    parameters.check(rule, **possible, **judge.options)

    async def score(group: Group) -> list[Score]:
        count = len(group.rollouts)
        logged: list[dict[str, Any]] = [{} for _ in range(count)]

        def log_extra(name: str, values: list[Any]) -> None:
            for named, value in zip(logged, values, strict=True):
                named[name] = value

        offered = _lists(group, row_format) | {
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * count),
        }
        if missing := [name for name in parameters.required if name not in offered]:
            raise BadResult(
                f"needs the column '{missing[0]}'; beside its prompt and label, the row has "
                f"{', '.join(group.metadata) or 'none'}"
            )
        results = await resolved(function(**parameters.taken_of(offered) | judge.options))
        rewards = map(_plain, listed(results, count))
        # In TRL, None means that the function does not apply to this row, and the others decide.
        return [
            Score(None)
            if one is None and in_a_sum
            else read_score(named | {"reward": one}, rollout)
            for one, named, rollout in zip(rewards, logged, group.rollouts, strict=True)
        ]

    # A TRL function may compare completions.
    return Scorer(score).having(needs_whole_group=True)


def _lists(group: Group, row_format: RowFormat) -> dict[str, Any]:
    label_columns = [row_format.label_key] if row_format.label_key else _LABEL_COLUMNS
    row = {} if group.label is None else dict.fromkeys(label_columns, group.label)
    row |= {"data_source": group.data_source} | group.metadata
    is_chat = row_format.is_chat and bool(group.messages)
    row["prompts"] = group.messages if is_chat else "".join(m["content"] for m in group.messages)
    return {name: [value] * len(group.rollouts) for name, value in row.items()} | {
        "completions": [_turns(r, group) if is_chat else r.response for r in group.rollouts],
        "completion_ids": [joined(rollout, "response_ids") for rollout in group.rollouts],
    }


def _turns(rollout: Rollout, group: Group) -> list[dict[str, Any]]:
    """A single turn keeps its reasoning and tags in `content`, where TRL's format rewards look."""
    if len(rollout.sequences) == 1 and not has_replies(rollout):
        return [{"role": "assistant", "content": rollout.response}]
    if rollout.messages[: len(group.messages)] == group.messages:
        return rollout.messages[len(group.messages) :]
    # The agent has made a prompt of its own.
    return list(dropwhile(lambda message: message["role"] != "assistant", rollout.messages))


def _plain(result: Any) -> Any:
    return result.item() if hasattr(result, "item") else result  # A function may return a tensor.
