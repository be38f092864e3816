"""A short request that any sound server answers, whatever the run's prompts and settings are."""

from rolloutd.config.task import Sampling
from rolloutd.inference.engines.base import Request
from rolloutd.model.files import ModelFiles

TRIAL_TOKENS = 32


def trial_prompt(model: ModelFiles) -> list[int]:
    ids: list[int] = model.tokenizer.encode("Count to fifty: 1, 2, 3,", add_special_tokens=False)
    return ids


def trial_request(prompt_ids: list[int], tokens: int = TRIAL_TOKENS) -> Request:
    return Request(prompt_ids, len(prompt_ids), Sampling(), tokens, min_new_tokens=tokens)
