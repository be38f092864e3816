"""The `llm` judge: a model on a chat-completions server grades by a rubric."""

import logging
import random
import re
from http import HTTPStatus
from typing import Any, NamedTuple, Self

from pydantic import Field, HttpUrl, model_validator

from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.core.images import data_uri, digest_of
from rolloutd.plugins.judges import transcript, verdicts
from rolloutd.plugins.judges.base import (
    BuiltIn,
    Place,
    Scorer,
    ServerFailed,
    each_rollout,
    whole_group,
)
from rolloutd.plugins.judges.results import BadResult, Score
from rolloutd.plugins.judges.server import chat_server

log = logging.getLogger(__name__)

_REASON_CHARACTERS = 20_000
_GRADE = "You grade the assistant's part of a conversation by this rubric:"
_RANK = (
    "You rank several numbered candidates for the assistant's part of a conversation by this "
    "rubric:"
)
_NOT_UNDERSTOOD = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_ABOUT_SCHEMAS = re.compile(r"response.format|json.schema|structured|grammar|guided", re.I)


class _Question(NamedTuple):
    task: str
    key: str  # The verdict's name.
    example: str
    meaning: str
    schema: dict[str, Any]

    def instructions(self, rubric: str, *, structured: bool) -> str:
        form = (
            f'Reply with a JSON object: your brief reasons under "reason", and then "{self.key}"'
            if structured
            else "Give your reasons briefly. End with a line of the form "
            f'"{self.key.title()}: {self.example}"'
        )
        return f"{self.task}\n\n{rubric.strip()}\n\n{form}, which {self.meaning}."

    def response_format(self) -> dict[str, Any]:
        """The reasons come first, so that the verdict can follow from them."""
        schema = {
            "type": "object",
            "properties": {"reason": {"type": "string"}, self.key: self.schema},
            "required": ["reason", self.key],
            "additionalProperties": False,
        }
        named = {"name": "verdict", "strict": True, "schema": schema}
        return {"type": "json_schema", "json_schema": named}


class LlmJudge(BuiltIn):
    url: HttpUrl
    model: str
    rubric: str = Field(min_length=1)
    api_key: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    scale: tuple[float, float] = (0, 10)
    show_images: bool = False
    show_label: bool = True
    structured: bool = True  # Whether a server that can is held to a JSON schema.
    request: dict[str, Any] = Field(default_factory=dict)  # More fields, such as `temperature`.

    @model_validator(mode="after")
    def _can_be_asked(self) -> Self:
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale must go from the lowest score to a higher one")
        if taken := self.request.keys() & {"model", "messages", "stream"}:
            raise ValueError(f"request may not set {taken.pop()}")
        return self

    def build(self, judge: Judge, place: Place) -> Scorer:
        if judge.scope == "group":
            return whole_group(_Grader(self).rank, only_waits=True)
        return each_rollout(_Grader(self).grade, only_waits=True)


class _Grader:
    def __init__(self, settings: LlmJudge) -> None:
        self._settings = settings
        self._server = chat_server(settings.url, settings.api_key, settings.headers)
        self._is_structured = settings.structured and "response_format" not in settings.request

    async def grade(self, rollout: Rollout, group: Group) -> Score:
        lowest, highest = self._settings.scale
        meaning = f"gives a number from {lowest:g} (worst) to {highest:g} (best)"
        question = _Question(_GRADE, "score", "N", meaning, {"type": "number"})
        reply, data = await self._ask(question, group, [rollout])
        score = verdicts.score_in(reply, data, highest)
        if score is None or not lowest <= score <= highest:
            raise self._unreadable(reply, f"its own score from {lowest:g} to {highest:g}")
        return Score((score - lowest) / (highest - lowest), notes={"reason": _reason_in(reply)})

    async def rank(self, group: Group) -> list[Score]:
        """A rollout's reward is the share of the others that it beats, with half for a tie."""
        if (count := len(group.rollouts)) == 1:
            return [Score(0.5)]
        numbers = random.sample(range(1, count + 1), count)  # A model favours some places.
        by_number = dict(zip(numbers, group.rollouts, strict=True))
        meaning = (
            "names each candidate once, from best to worst, with = between equals, as in 2 > 3 = 1"
        )
        question = _Question(_RANK, "ranking", "2 > 3 = 1", meaning, {"type": "string"})
        reply, data = await self._ask(question, group, [by_number[n] for n in sorted(numbers)])
        tiers, reason = verdicts.ranking_in(reply, data), _reason_in(reply)
        if sorted(number for tier in tiers for number in tier) != sorted(numbers):
            raise self._unreadable(reply, f"a ranking of the candidates 1 to {count}")
        rewards: dict[int, float] = {}
        below = count
        for tier in tiers:
            below -= len(tier)
            rewards |= dict.fromkeys(tier, (below + (len(tier) - 1) / 2) / (count - 1))
        return [Score(rewards[n], notes={"reason": reason, "candidate": n}) for n in numbers]

    async def _ask(
        self, question: _Question, group: Group, rollouts: list[Rollout]
    ) -> tuple[str, str]:
        """Gives the reply, and the text that it is about."""
        label = group.label if self._settings.show_label else None
        data = transcript.render(group, rollouts, label)
        content = _with_images(data, rollouts) if self._settings.show_images else data
        structured = self._is_structured
        try:
            reply = await self._reply(question, content, structured=structured)
        except ServerFailed as error:
            is_suspect = error.refusal in _NOT_UNDERSTOOD or _ABOUT_SCHEMAS.search(str(error))
            if not (structured and is_suspect):
                raise
            # Only if the same request works without the schema was the schema at fault.
            reply = await self._reply(question, content, structured=False)
            if self._is_structured:
                log.warning("the grader takes no schema, so it is asked for text: %s", error)
            self._is_structured = False
        return verdicts.without_reasoning(reply, data), data

    async def _reply(self, question: _Question, content: Any, *, structured: bool) -> str:
        settings = self._settings
        system = question.instructions(settings.rubric, structured=structured)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        body = {**settings.request, "model": settings.model, "messages": messages}
        body |= {"response_format": question.response_format()} if structured else {}
        match reply := await self._server.post(body):
            case {"choices": [{"finish_reason": "length"}, *_]}:
                raise BadResult(f"got a reply from {self._server} that ran out of tokens")
            case {"choices": [{"message": {"content": str(text)}}, *_]}:
                return text
        failure = ServerFailed if isinstance(reply, dict) and "error" in reply else BadResult
        raise failure(f"got no chat completion from {self._server}: {reply!r:.200}")

    def _unreadable(self, reply: str, wanted: str) -> BadResult:
        return BadResult(
            f"got a reply from {self._server} that ends in {reply[-200:]!r}, not {wanted}"
        )


def _reason_in(reply: str) -> str:
    reason = str(verdicts.object_in(reply).get("reason", reply))
    return reason[-_REASON_CHARACTERS:].encode(errors="replace").decode()


def _with_images(text: str, rollouts: list[Rollout]) -> str | list[dict[str, Any]]:
    """Each image follows the text once, under the digest by which the text names it."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}]
    for image in dict.fromkeys(i for r in rollouts for one in r.sequences for i in one.images):
        parts.append({"type": "text", "text": f"The image {digest_of(image)}:"})
        parts.append({"type": "image_url", "image_url": {"url": data_uri(image)}})
    return parts if len(parts) > 1 else text
