"""Writes rollouts in ATIF, Harbor's trajectory format. This blocks.

    group-12-rollout-45/trajectory.json   the conversation that ends with the rollout's last turn
                        sequence-1.json   each other sequence: a sub-agent, or a compacted context
                        SHA256.png        each image

The others are files of their own, since Inspect Scout reads no embedded ones.
"""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.core.images import digest_of, open_image
from rolloutd.core.messages import Messages, text_of
from rolloutd.core.parts import has_image, is_image
from rolloutd.core.version import VERSION
from rolloutd.errors import InvalidRequest
from rolloutd.formats.trajectories import Write

Json = dict[str, Any]
ReadTurns = Callable[[Rollout, int], Messages]  # Gives the messages of one sequence.

_OURS = re.compile(r"group-\d+-rollout-\d+(-\d+)?")
_CALL, _REFERENCES = "source_call_id", "subagent_trajectory_ref"
_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_OF_GROUP = ("group_id", "task_name", "train_step", "row", "epoch", "data_source", "label")
_OF_ROLLOUT = (
    *("rollout_id", "reward", "reward_parts", "role_rewards"),
    *("finish_reason", "error", "metadata"),
)


@contextmanager
def open_atif(folder: Path, model: str, reader: Callable[[], ReadTurns]) -> Iterator[Write]:
    """The folder appears whole when the block ends. It replaces only an earlier such export."""
    if folder.exists() and not (
        folder.is_dir() and all(_OURS.fullmatch(one.name) for one in folder.iterdir())
    ):
        raise InvalidRequest(f"{folder} is no earlier ATIF export, so it is not replaced")
    folder, seen = folder.resolve(), Counter[str]()
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as aside:
        (unfinished := Path(aside, "new")).mkdir()

        def write(groups: Iterable[Group]) -> None:
            for group in groups:
                for rollout in group.rollouts:
                    seen[name := f"group-{group.group_id}-rollout-{rollout.rollout_id}"] += 1
                    name += f"-{seen[name]}" * (seen[name] > 1)  # It has ended more than once.
                    (unfinished / name).mkdir()
                    _Writer(unfinished / name, group, rollout, model).write(reader)

        yield write
        if folder.exists():
            shutil.move(folder, Path(aside, "old"))
        unfinished.rename(folder)


class _Writer:
    def __init__(self, folder: Path, group: Group, rollout: Rollout, model: str) -> None:
        self._folder, self._group, self._rollout, self._model = folder, group, rollout, model
        self._turns = rollout.turns
        images = (*group.images, *(image for one in rollout.sequences for image in one.images))
        self._images = {digest_of(image): image for image in images}

    def write(self, reader: Callable[[], ReadTurns]) -> None:
        group, rollout, turns = self._group, self._rollout, self._turns
        main, own = turns[-1].sequence if turns else 0, rollout.messages[len(group.messages) :]
        # A program that has its own system message has put the prompt in its conversation itself.
        messages = own if own and own[0].get("role") == "system" else rollout.messages
        if turns and not own:
            messages = reader()(rollout, main)  # It was put, with tokens alone.
        steps, by_turn = self._steps(messages, main, len(own) if own else len(messages))
        earlier: list[Json] = []
        for place in dict.fromkeys(turn.sequence for turn in turns if turn.sequence != main):
            reference, given = self._write_other(place, reader()(rollout, place))
            began = next(n for n, turn in enumerate(turns) if turn.sequence == place)
            if callers := [step for number, step in by_turn.items() if number < began]:
                _result_for(callers[-1], given).setdefault(_REFERENCES, []).append(reference)
            else:
                earlier.append(reference)
        if earlier:
            steps.insert(0, _earlier_contexts(earlier))
        extra = {name: getattr(group, name) for name in _OF_GROUP}
        extra |= {"group_status": group.status, "group_metadata": group.metadata}
        extra |= {name: getattr(rollout, name) for name in _OF_ROLLOUT}
        extra["role"] = rollout.sequences[main].role
        if not turns:  # With the tokens gone, other sequences are only in here.
            extra["response"] = rollout.response
        self._save("trajectory", group.task_name, steps, extra)

    def _write_other(self, place: int, messages: Messages) -> tuple[Json, str]:
        """Gives the reference to it, and the text that it began with."""
        sequence, (steps, _) = self._rollout.sequences[place], self._steps(messages, place)
        name = sequence.role or sequence.cause.partition(":")[0] or "earlier_context"
        reference = self._save(f"sequence-{place}", name, steps, {"cause": sequence.cause})
        return reference, text_of(messages[0])

    def _steps(
        self, messages: Messages, place: int, own: int | None = None
    ) -> tuple[list[Json], dict[int, Json]]:
        """Also gives the steps of this sequence's turns, by their numbers in the rollout."""
        steps: list[Json] = []
        written = []  # A prompt may hold assistant messages too.
        for number, message in enumerate(messages):
            role, content = message.get("role"), self._content(message)
            last = steps[-1] if steps else {}
            calls = [call["tool_call_id"] for call in last.get("tool_calls", ())]
            # Among tokens alone, a tool's result looks like a user's message.
            is_result = role == "tool" or (role == "user" and calls and own is None)
            if is_result and last.get("source") == "agent":
                named = message.get("tool_call_id") or (calls[0] if len(calls) == 1 else None)
                result = {"content": content} | ({_CALL: named} if named in calls else {})
                last.setdefault("observation", {"results": []})["results"].append(result)
            elif role == "assistant":
                steps.append(self._agent_step(message, content))
                written += steps[-1:] * (own is None or number >= len(messages) - own)
            else:
                source = "system" if role in ("system", "developer") else "user"
                steps.append({"source": source, "message": content})
        turns = [(n, turn) for n, turn in enumerate(self._turns) if turn.sequence == place]
        prompt_tokens, by_turn = len(self._rollout.sequences[place].prompt_ids), {}
        for step in written:
            step["metrics"] = {}  # Readers take only a step that has them for a call of the model.
        for (number, turn), step in zip(turns[::-1], written[::-1], strict=False):
            step["metrics"]["prompt_tokens"] = prompt_tokens + turn.start
            step["metrics"]["completion_tokens"] = turn.end - turn.start
            by_turn[number] = step
        for step in written[: -len(turns)] if turns else ():
            del step["metrics"]
            step["is_copied_context"] = True  # Another sequence has sampled it.
        return steps, dict(sorted(by_turn.items()))

    def _agent_step(self, message: Json, content: Any) -> Json:
        step = {"source": "agent", "message": content, "model_name": self._model or None}
        if reasoning := message.get("reasoning_content"):
            step["reasoning_content"] = str(reasoning)
        if calls := message.get("tool_calls"):
            step["tool_calls"] = [_call(call, number) for number, call in enumerate(calls, 1)]
        return step

    def _content(self, message: Json) -> str | list[Json]:
        if not has_image(message.get("content")):
            return text_of(message)
        return [
            self._image(part) if is_image(part) else _text(text_of({"content": [part]}))
            for part in message["content"]
        ]

    def _image(self, part: Json) -> Json:
        if not (data := self._images.get(digest := part.get("digest", ""))):
            return _text(f"[image {digest}, which is not kept]")
        image = open_image(data)
        if (kind := image.get_format_mimetype()) in _MEDIA_TYPES:
            (path := self._folder / f"{digest}.{str(kind).partition('/')[2]}").write_bytes(data)
        else:
            kind, path = "image/png", self._folder / f"{digest}.png"
            image.convert("RGBA").save(path)
        return {"type": "image", "source": {"media_type": kind, "path": path.name}}

    def _save(self, name: str, agent: str, steps: list[Json], extra: Json) -> Json:
        steps = steps or [{"source": "system", "message": "This rollout has no messages."}]
        reference = {"trajectory_id": f"{self._folder.name}-{name}"}
        trajectory = reference | {
            "schema_version": "ATIF-v1.7",
            "session_id": self._folder.name,
            "agent": {"name": agent, "version": VERSION, "model_name": self._model or None},
            "steps": [{"step_id": number} | step for number, step in enumerate(steps, 1)],
            "extra": extra,
        }
        # A dataset's row may hold half a surrogate pair, for which readers would skip the file.
        text = json.dumps(trajectory, ensure_ascii=False).encode(errors="replace")
        (self._folder / f"{name}.json").write_bytes(text)
        return reference | {"trajectory_path": f"{name}.json"}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _call(call: Json, number: int) -> Json:
    """ATIF takes only an object for arguments, so those that are none are given as `unparsed`."""
    function = call.get("function", call)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {
        "tool_call_id": str(call.get("id") or f"call{number}"),
        "function_name": str(function.get("name", "")),
        "arguments": arguments if isinstance(arguments, dict) else {"unparsed": arguments},
    }


def _result_for(step: Json, given: str) -> Json:
    """The result of the call that began a sub-agent: the one whose words it was given most of."""

    def shared(call: Json) -> int:
        return sum(len(v) for v in call["arguments"].values() if isinstance(v, str) and v in given)

    results: list[Json] = step.setdefault("observation", {"results": []})["results"]
    calls = step.get("tool_calls", [])
    best = max(calls, key=shared, default=None)
    named = best["tool_call_id"] if best and (len(calls) == 1 or shared(best)) else None
    if not (found := [result for result in results if result.get(_CALL) == named]):
        results += (found := [{_CALL: named}])
    return found[0]


def _earlier_contexts(references: list[Json]) -> Json:
    return {
        "source": "system",
        "message": "The rollout began in other contexts.",
        "observation": {"results": [{_REFERENCES: references}]},
        "extra": {"context_management": {"type": "compaction", "boundary": "replace"}},
    }
