"""What the tests' programs share. It needs only the standard library, and so starts fast."""

import http.client
import json
import os
from pathlib import Path


def say(words):
    """Text that makes the parrot answer with `words`, which no request then holds by chance."""
    return f"({words.encode().hex()})"


def chat(*texts, **options):
    """The texts are the user's and the model's, in turn. Gives the model's next one."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    body = json.dumps({"messages": messages} | options)
    connection.request("POST", "/v1/chat/completions", body, key)
    reply = json.load(connection.getresponse())
    if "error" in reply:
        raise OSError(reply["error"]["message"])
    return reply["choices"][0]["message"]["content"]


def record(**result):
    Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps(result))
