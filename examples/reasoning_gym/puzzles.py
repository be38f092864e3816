"""Rows from reasoning-gym, and its own check of an answer."""

import json
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

import rolloutd


def row(context: rolloutd.GeneratorContext) -> dict[str, Any]:
    kind = context.random.choice(context.options["kinds"])
    # reasoning-gym adds its seed to the index, so seeds 1 and 2 would share all puzzles but one.
    entry = reasoning_gym.create_dataset(kind, size=1, seed=context.random.getrandbits(48))[0]
    prompt = f"{entry['question']}\n\nEnd with your answer between <answer> and </answer>."
    return {"prompt": prompt, "label": json.dumps(entry), "data_source": kind}


def score(context: rolloutd.JudgeContext) -> float:
    """Only a right answer counts. Many of its checks also reward a text that merely holds it."""
    check = reasoning_gym.get_score_answer_fn(context.group.data_source)
    answer = extract_answer(context.rollout.answer)
    return float(check(answer, json.loads(context.group.label)) == 1)
