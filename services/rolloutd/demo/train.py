"""A plain GRPO loop. Everything about generation is in three calls to the buffer."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from rolloutd.client import Client
from rolloutd.data import Group

BATCH_SIZE = 4
LEARNING_RATE = 1e-5
CLIP = 0.2


def train(buffer: Client, model_name: str, steps: int, folder: Path) -> None:
    disable_progress_bar()
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    buffer.start(fresh=True)

    print("step  reward  generate_s  p50_s  p99_s  train_s  update_s  leftovers  sample")
    for step in range(1, steps + 1):
        batch = buffer.produce_batch(batch_size=BATCH_SIZE, train_step=step)

        began = time.monotonic()
        tokens = sum(int(r.response_mask.sum()) for group in batch.groups for r in group.rollouts)
        for group in batch.groups:
            if (loss := grpo_loss(model, group)) is not None:
                (loss / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        trained = time.monotonic()

        model.save_pretrained(folder / f"step-{step}")
        buffer.update_weights(model_step=step, path=folder / f"step-{step}")
        if step > 1:
            shutil.rmtree(folder / f"step-{step - 1}")

        stats, first = batch.stats, batch.groups[0]
        leftovers = stats.leftover_completed + stats.leftover_aborted + stats.leftover_expired
        print(
            f"{step:4}  {stats.raw_rewards_sum / stats.raw_rewards_count:6.2f}"
            f"  {stats.produce_time_s:10.1f}  {stats.group_gen_p50_s:5.1f}"
            f"  {stats.group_gen_p99_s:5.1f}  {trained - began:7.1f}"
            f"  {time.monotonic() - trained:8.1f}  {leftovers:9}"
            f"  {first.messages[-1]['content']} {first.rollouts[0].response!r:.30}"
        )


def grpo_loss(model: Any, group: Group) -> torch.Tensor | None:
    """The clipped policy loss, summed over the group's tokens. None if all rewards are equal."""
    rewards = np.array([rollout.reward for rollout in group.rollouts], dtype=np.float32)
    if rewards.std() == 0:
        return None
    advantages = torch.tensor((rewards - rewards.mean()) / rewards.std())[:, None]

    def padded(name: str) -> torch.Tensor:
        rows = [torch.tensor(getattr(rollout, name)) for rollout in group.rollouts]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    responses = padded("response_ids").long()
    prompts = torch.tensor(group.prompt_ids).long().expand(len(responses), -1)
    # The logits at one position predict the next token, so the last token is not an input.
    inputs = torch.cat([prompts, responses[:, :-1]], dim=1)
    logits = model(input_ids=inputs, logits_to_keep=responses.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(dim=-1).gather(-1, responses[..., None]).squeeze(-1)

    ratio = (logprobs - padded("logprobs")).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(gain * padded("response_mask")).sum()
