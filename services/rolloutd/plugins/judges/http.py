"""The `http` judge: asks a reward server."""

import json
from collections.abc import Mapping
from typing import Any

import aiohttp
from pydantic import Field, HttpUrl

from rolloutd.config.loading import read_options
from rolloutd.config.secrets import without_secrets
from rolloutd.config.section import Section
from rolloutd.data import Group, Rollout
from rolloutd.plugins.judges.base import BadResult, Score, Scorer, each_rollout, read_score


class Options(Section):
    url: HttpUrl
    headers: dict[str, str] = Field(default_factory=dict)


def build(options: Mapping[str, Any]) -> Scorer:
    settings = read_options(Options, options)
    url = str(settings.url)
    shown = without_secrets(url)

    async def judge(rollout: Rollout, group: Group) -> Score:
        body = {
            "messages": group.messages,
            "response": rollout.response,
            "finish_reason": rollout.finish_reason,
            "label": group.label,
            "data_source": group.data_source,
            "metadata": group.metadata,
        }
        unbounded = aiohttp.ClientTimeout()  # `judge_timeout_s` bounds the whole call.
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=settings.headers, timeout=unbounded
            ) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:  # Its text may hold the URL's secrets.
            raise BadResult(f"cannot reach {shown}: {type(error).__name__}") from None
        if reply.status != 200:
            raise BadResult(f"got {reply.status} from {shown}: {text:.200}")
        try:
            return read_score(json.loads(text))
        except json.JSONDecodeError:
            raise BadResult(f"got no JSON from {shown}: {text:.200}") from None

    return each_rollout(judge)
