"""A short request that any sound server answers, whatever the run's prompts and settings are."""

import secrets

from rolloutd.config.task import Sampling
from rolloutd.inference.engines.base import Request
from rolloutd.model.files import ModelFiles

TRIAL_TOKENS = 32


def trial_prompt(model: ModelFiles) -> list[int]:
    ids: list[int] = model.tokenizer.encode("Count to fifty: 1, 2, 3,", add_special_tokens=False)
    return ids


def trial_request(prompt_ids: list[int], tokens: int = TRIAL_TOKENS) -> Request:
    return Request(
        request_id=secrets.token_hex(16),
        input_ids=prompt_ids,
        prompt_length=len(prompt_ids),
        sampling=Sampling(),
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        seed=None,
        experts_from=None,
    )
