"""A program that times its turns: python endpoint_program.py CONTEXT_TOKENS TURNS PAUSE_S

It first fills its context, a message at a time. After each timed turn, it asks the engine directly
for as much. `rig.json` beside it names the engine and the inference service's process.
"""

import http.client
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

MESSAGE_TOKENS, TURN_TOKENS = 600, 8


def post(url: str, body: dict[str, Any], key: str = "") -> tuple[Any, float]:
    """Gives the reply, and the seconds from the first byte sent to the last one received."""
    place, data = urlsplit(url), json.dumps(body)
    connection = http.client.HTTPConnection(place.netloc, timeout=600)
    connection.connect()
    began = time.perf_counter()
    connection.request("POST", place.path, data, {"Authorization": f"Bearer {key}"})
    reply = connection.getresponse().read()
    return json.loads(reply), time.perf_counter() - began


def take_turn(messages: list[dict[str, str]], tokens: int) -> float:
    words = " ".join(f"w{random.randrange(5, 20_000)}" for _ in range(tokens))
    messages.append({"role": "user", "content": words})
    url, key = f"{os.environ['OPENAI_BASE_URL']}/chat/completions", os.environ["OPENAI_API_KEY"]
    reply, seconds = post(url, {"messages": messages, "max_tokens": TURN_TOKENS}, key)
    messages.append(reply["choices"][0]["message"])
    return seconds


def cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main(context_tokens: int, turns: int, pause_s: float) -> None:
    rig = json.loads(Path(__file__).with_name("rig.json").read_text())
    messages: list[dict[str, str]] = []
    for _ in range(context_tokens // MESSAGE_TOKENS):
        time.sleep(random.uniform(0, 2 * pause_s))
        take_turn(messages, MESSAGE_TOKENS)
    direct = {
        "input_ids": [random.randrange(5, 20_000) for _ in range(context_tokens)],
        "sampling_params": {"max_new_tokens": TURN_TOKENS},
        "return_logprob": True,
    }
    before, own, floor = cpu_s(rig["pid"]), [], []
    for _ in range(turns):
        time.sleep(random.uniform(0, 2 * pause_s))
        own.append(take_turn(messages, TURN_TOKENS))
        floor.append(post(f"{rig['engine']}/generate", direct)[1])
    result = {"own": own, "floor": floor, "cpu_s": (cpu_s(rig["pid"]) - before) / turns}
    Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
