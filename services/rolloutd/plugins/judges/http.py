"""The `http` judge: asks a reward server."""

import ipaddress
import json
import urllib.request
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import aiohttp
from pydantic import Field, HttpUrl

from rolloutd.config.loading import read_options
from rolloutd.config.secrets import without_secrets
from rolloutd.config.section import Section
from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import BadResult, Score, Scorer, each_rollout, read_score


class Options(Section):
    url: HttpUrl
    headers: dict[str, str] = Field(default_factory=dict)


def build(options: Mapping[str, Any]) -> Scorer:
    settings = read_options(Options, options)
    url = str(settings.url)
    shown, proxy = without_secrets(url), _proxy_for(settings.url)
    shown += f" through the proxy {without_secrets(proxy)}" if proxy else ""

    async def judge(rollout: Rollout, group: Group) -> Score:
        body = {
            "messages": group.messages,
            "answer": rollout.answer,
            "response": rollout.response,
            "conversation": rollout.messages,
            "finish_reason": rollout.finish_reason,
            "label": group.label,
            "data_source": group.data_source,
            "metadata": group.metadata,
        }
        unbounded = aiohttp.ClientTimeout()  # `judge_timeout_s` bounds the whole call.
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=settings.headers, proxy=proxy, timeout=unbounded
            ) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:  # The error's text may hold the URL's secrets.
            raise BadResult(f"cannot reach {shown}: {type(error).__name__}") from None
        if reply.status != 200:
            raise BadResult(f"got {reply.status} from {shown}: {text:.200}")
        try:
            return read_score(json.loads(text))
        except json.JSONDecodeError:
            raise BadResult(f"got no JSON from {shown}: {text:.200}") from None

    return replace(each_rollout(judge), only_waits=True)


def _proxy_for(url: HttpUrl) -> str | None:
    """By `http_proxy`, `https_proxy` and `no_proxy`. No proxy can reach this host's loopback.

    aiohttp's `trust_env` would also read ~/.netrc, and then refuse an Authorization header.
    """
    host = (url.host or "").strip("[]")
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = host == "localhost"
    if is_local or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
