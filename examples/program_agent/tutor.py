"""An ordinary `openai` script. It asks for a sum, and gives the model three tries."""

import json
import os
import re
from pathlib import Path
from typing import Any

from openai import OpenAI

row = json.loads(Path(os.environ["ROLLOUT_INPUT"]).read_text())
client = OpenAI()  # It finds its address and key in the environment.
messages: list[Any] = row["messages"]
reward = 0.0

for tries in range(1, 4):
    completion = client.chat.completions.create(model="policy", messages=messages, max_tokens=24)
    answer = completion.choices[0].message.content or ""
    if re.findall(r"\d+", answer)[-1:] == [str(row["label"])]:
        reward = 1 / tries
        break
    messages += [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "That is wrong. Give only the number."},
    ]

Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps({"reward": reward, "tries": tries}))
