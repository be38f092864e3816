"""The `http` judge: asks a reward server."""

from pydantic import Field, HttpUrl

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.core.parts import with_data_uris
from rolloutd.plugins.judges.base import Score, Scorer, each_rollout, read_score
from rolloutd.plugins.judges.server import Server


class Options(Section):
    url: HttpUrl
    headers: dict[str, str] = Field(default_factory=dict)


def build(judge: Judge) -> Scorer:
    settings = read_options(Options, judge.options)
    server = Server(settings.url, settings.headers)

    async def score(rollout: Rollout, group: Group) -> Score:
        images = [image for sequence in rollout.sequences for image in sequence.images]
        body = {
            "messages": with_data_uris(group.messages, group.images),
            "answer": rollout.answer,
            "response": rollout.response,
            "conversation": with_data_uris(rollout.messages, [*group.images, *images]),
            "finish_reason": rollout.finish_reason,
            "label": group.label,
            "data_source": group.data_source,
            "metadata": group.metadata,
        }
        return read_score(await server.post(body), rollout)

    return each_rollout(score).having(only_waits=True)
