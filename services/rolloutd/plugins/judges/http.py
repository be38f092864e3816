"""The `http` judge: asks a reward server."""

from typing import Any

from pydantic import Field, HttpUrl

from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.core.parts import with_data_uris
from rolloutd.plugins.judges.base import BuiltIn, Place, Scorer, each_rollout
from rolloutd.plugins.judges.server import Server


class HttpJudge(BuiltIn):
    url: HttpUrl
    headers: dict[str, str] = Field(default_factory=dict)

    def build(self, judge: Judge, place: Place) -> Scorer:
        server = Server(self.url, self.headers)
        return each_rollout(lambda one, group: server.post(_body(one, group)), only_waits=True)


def _body(rollout: Rollout, group: Group) -> dict[str, Any]:
    images = [image for sequence in rollout.sequences for image in sequence.images]
    return {
        "messages": with_data_uris(group.messages, group.images),
        "answer": rollout.answer,
        "response": rollout.response,
        "conversation": with_data_uris(rollout.messages, [*group.images, *images]),
        "finish_reason": rollout.finish_reason,
        "label": group.label,
        "data_source": group.data_source,
        "metadata": group.metadata,
    }
