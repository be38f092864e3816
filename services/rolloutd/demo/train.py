"""A plain GRPO loop. Everything about generation is in three calls to the buffer."""

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from rolloutd import losses
from rolloutd.client import Client

BATCH_SIZE = 4
LEARNING_RATE = 1e-5
CLIP = 0.2, 0.2
MICRO_BATCH_TOKENS = 1_024


def train(buffer: Client, model_name: str, steps: int, folder: Path) -> None:
    disable_progress_bar()
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    buffer.start()

    print("step  reward  generate_s  p50_s  p99_s  train_s  update_s  leftovers  sample")
    for step in range(1, steps + 1):
        batch = buffer.produce_batch(batch_size=BATCH_SIZE, train_step=step)

        began = time.monotonic()
        for part in batch.micro_batches(MICRO_BATCH_TOKENS, advantages="grpo"):
            part = part.to_torch()
            logprobs = losses.score(model, part, temperature=1.0).logprobs
            losses.dapo(logprobs, part, clip=CLIP).value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        trained = time.monotonic()

        buffer.update_weights(model_step=step, model=model, path=folder / f"step-{step}")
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
