"""Knows a reward function of TRL, slime or verl by its parameters, and calls it as they would.

verl's `extra_info` gains `num_turns`. TRL's function gets no `trainer_state`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import dropwhile, groupby
from types import SimpleNamespace
from typing import Any

from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.core.packing import NOT_SAMPLED
from rolloutd.plugins.judges.base import Place, Scorer, each_rollout, has_replies, whole_group
from rolloutd.plugins.judges.results import BadResult, Score, listed
from rolloutd.system.aio import resolved

_OF_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_OF_TRL = {"prompts", "completions", "completion_ids"}
_ONLY_IN_TRL = {"trainer_state", "environments"}
# The dataset reader takes the label out of its column, and does not say which that was.
_LABEL_COLUMNS = ("label", "answer", "final_answer", "ground_truth", "solution")


class Parameters:
    """What the user's function takes."""

    def __init__(self, function: Callable[..., Any], judge: Judge) -> None:
        self.judge, self._signature = judge, inspect.signature(function)
        self.names = list(self._signature.parameters)
        every = self._signature.parameters.values()
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in every)
        self.required = [  # The parameters with no default and no value in the judge's options.
            one.name
            for one in every
            if one.default is one.empty
            and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            and one.name not in judge.options
        ]

    def keywords(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `offered` that it takes, and the judge's options."""
        taken = {key: one for key, one in offered.items() if self._takes_any or key in self.names}
        return taken | self.judge.options

    def check(self, rule: str, /, *args: Any, **kwargs: Any) -> None:
        """Raises ValueError, which states `rule`, unless a call with these arguments would fit."""
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"cannot call '{self.judge.name}' ({error}): {rule}") from None


def for_its_trainer(
    function: Callable[..., Any], parameters: Parameters, place: Place
) -> Scorer | None:
    """None if the function was written for rolloutd. Raises ValueError."""
    names, scope = parameters.names, parameters.judge.scope
    if names == ["completions"] or (len(names) > 1 and _OF_TRL.intersection(names)):
        return _as_trl(function, parameters, place)
    if len(names) > 1 and names[0].endswith("args") and names[1] in ("sample", "samples"):
        return _as_slime(function, parameters)
    if scope == "rollout" and (len(parameters.required) > 1 or "solution_str" in names):
        return _as_verl(function, parameters)
    return None


def _as_verl(function: Callable[..., Any], parameters: Parameters) -> Scorer:
    required, options = parameters.required, parameters.judge.options

    def call(callee: Callable[..., Any], *values: Any) -> Any:
        if set(required) <= set(_OF_VERL):
            return callee(**parameters.keywords(dict(zip(_OF_VERL, values, strict=True))))
        # Two parameters of other names are the response and the label.
        return callee(*(values[1:3] if len(required) == 2 else values[: len(required)]), **options)

    def score(rollout: Rollout, group: Group) -> Any:
        extra_info = group.metadata.get("extra_info") or {}
        if isinstance(extra_info, dict):
            # verl counts each prompt, each turn of the model, and each round of replies to it.
            sampled = (one.response_model_steps != NOT_SAMPLED for one in rollout.sequences)
            turns = sum(1 + len(list(groupby(own.tolist()))) for own in sampled)
            extra_info = extra_info | {"num_turns": turns}
        return call(function, group.data_source, rollout.response, group.label, extra_info)

    rule = f"a verl compute_score gets {', '.join(_OF_VERL)} and the judge's options"
    call(partial(parameters.check, rule), *_OF_VERL)
    return each_rollout(score)


def _as_trl(function: Callable[..., Any], parameters: Parameters, place: Place) -> Scorer:
    """It gets lists, by keyword. It may compare completions, so each call has a whole group."""
    possible = dict.fromkeys(set(parameters.required) - _ONLY_IN_TRL)
    rule = "a TRL reward function gets its lists, the row's columns and the judge's options"
    parameters.check(rule, **possible, **parameters.judge.options)

    async def score(group: Group) -> list[Any]:
        count = len(group.rollouts)
        logged: list[dict[str, Any]] = [{} for _ in range(count)]

        def log_extra(name: str, values: list[Any]) -> None:
            for named, value in zip(logged, values, strict=True):
                named[name] = value

        offered = _trl_lists(group, place) | {
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * count),
        }
        if missing := [name for name in parameters.required if name not in offered]:
            raise BadResult(
                f"needs the column '{missing[0]}'; beside its prompt and label, the row has "
                f"{', '.join(group.metadata) or 'none'}"
            )
        results = listed(await resolved(function(**parameters.keywords(offered))), count)
        rewards = [one.item() if hasattr(one, "item") else one for one in results]  # Of a tensor.
        # In TRL, None means that the function does not apply to this row, and the others decide.
        return [
            Score(None) if reward is None and place.in_a_sum else named | {"reward": reward}
            for reward, named in zip(rewards, logged, strict=True)
        ]

    return whole_group(score)


def _trl_lists(group: Group, place: Place) -> dict[str, Any]:
    label_columns = [place.label_key] if place.label_key else _LABEL_COLUMNS
    row = {} if group.label is None else dict.fromkeys(label_columns, group.label)
    row |= {"data_source": group.data_source} | group.metadata
    is_chat = place.is_chat and bool(group.messages)
    row["prompts"] = group.messages if is_chat else "".join(m["content"] for m in group.messages)
    return {name: [value] * len(group.rollouts) for name, value in row.items()} | {
        "completions": [_trl_turns(r, group) if is_chat else r.response for r in group.rollouts],
        "completion_ids": [_joined(rollout, "response_ids") for rollout in group.rollouts],
    }


def _trl_turns(rollout: Rollout, group: Group) -> list[dict[str, Any]]:
    """A single turn keeps its reasoning and tags in `content`, where TRL's format rewards look."""
    if len(rollout.sequences) == 1 and not has_replies(rollout):
        return [{"role": "assistant", "content": rollout.response}]
    if rollout.messages[: len(group.messages)] == group.messages:
        return rollout.messages[len(group.messages) :]
    # The agent has made a prompt of its own.
    return list(dropwhile(lambda message: message["role"] != "assistant", rollout.messages))


def _as_slime(function: Callable[..., Any], parameters: Parameters) -> Scorer:
    parameters.check("a slime reward function gets args and a sample", None, None)
    args = SimpleNamespace(**parameters.judge.options)

    async def call(samples: _Sample | list[_Sample]) -> Any:
        try:
            return await resolved(function(args, samples))
        except AttributeError as error:
            if error.obj is args:
                raise BadResult(f"reads args.{error.name}; add it to the judge's options") from None
            if isinstance(error.obj, _Sample):
                fields = ", ".join(vars(error.obj))
                raise BadResult(f"reads sample.{error.name}; a sample has {fields}") from None
            raise

    if parameters.judge.scope == "group" or parameters.names[1] == "samples":
        return whole_group(lambda group: call([_sample(one, group) for one in group.rollouts]))
    return each_rollout(lambda rollout, group: call(_sample(rollout, group)))


class _Sample(SimpleNamespace):
    """The fields of slime's `Sample` that a rollout can fill."""


class _Status(str):
    """Equals the member of slime's `Sample.Status` that has its value."""

    value = property(str)
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return bool(str(self) == getattr(other, "value", other))

    def __ne__(self, other: object) -> bool:
        return not self == other


def _sample(rollout: Rollout, group: Group) -> _Sample:
    """Several sequences are given as the first one's prompt, and then all their responses."""
    response_ids = _joined(rollout, "response_ids")
    own = group.metadata.get("metadata")  # The column that slime reads by default.
    cut_off = rollout.finish_reason in ("length", "context_limit", "timeout")
    return _Sample(
        prompt=group.messages,
        response=rollout.response,
        label=group.label,
        metadata=(own if isinstance(own, dict) else group.metadata) | rollout.metadata,
        status=_Status("truncated" if cut_off else "completed"),
        tokens=rollout.sequences[0].prompt_ids.tolist() + response_ids,
        response_length=len(response_ids),
        loss_mask=_joined(rollout, "response_mask"),
        rollout_log_probs=_joined(rollout, "logprobs"),
        index=rollout.rollout_id,
        group_index=group.group_id,
    )


def _joined(rollout: Rollout, array: str) -> list[Any]:
    """One of the per-token arrays, through all sequences, as `rollout.response` has their text."""
    return [entry for one in rollout.sequences for entry in getattr(one, array).tolist()]
