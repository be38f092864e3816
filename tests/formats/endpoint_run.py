"""A fifth stored run, from format 2 on: images, and an agent that was stopped at the endpoint."""

from tests.support import endpoint
from tests.support.vision import picture, uri

ANSWERS = "Yes", "Certainly"


def pictures():
    """Of the row, and of the agent's two turns. They are stored, as zlib may change."""
    return [uri(picture(seed, (32, 12))) for seed in range(3)]


def configure(cluster, uris):
    cluster.run = "stored"
    rows = [{"question": "What is this?", "image": uris[0]}]
    cluster.configure(endpoint.lending() | {"rows": rows})


def converse(agent, uris):
    """Gives each of the model's answers as it comes."""
    messages = []
    for url, words in zip(uris[1:], ANSWERS, strict=True):
        image = {"type": "image_url", "image_url": {"url": url}}
        text = {"type": "text", "text": endpoint.say(words)}
        messages.append({"role": "user", "content": [image, text]})
        messages.append(agent.chat(*messages))
        yield messages[-1]["content"]
