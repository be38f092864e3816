"""The run of `training.py` on TRL's `GRPOTrainer`, with the same judge, loss and precision."""

import json
import sys
import tempfile
import time
from typing import Any

from datasets import Dataset  # type: ignore[import-untyped]
from transformers import TrainerCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from benchmarks import training as ours
from rolloutd.plugins.judges.math import is_correct


def judge(
    completions: list[list[dict[str, str]]], answer: list[int], **_: Any
) -> list[float | None]:
    pairs = zip(completions, answer, strict=True)
    return [float(is_correct(messages[-1]["content"], label)) for messages, label in pairs]


class Evaluate(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step % ours.EVALUATE_EVERY:
            return
        began = time.perf_counter()
        reward = ours.held_out_reward(given["model"], args.seed)
        took_s = time.perf_counter() - began
        print("evaluated", json.dumps([state.global_step, reward, took_s]), flush=True)

    on_train_begin = on_step_end


def main(seed: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        settings = GRPOConfig(
            out,
            seed=seed,
            max_steps=ours.RACE_STEPS,
            per_device_train_batch_size=ours.BATCH_SIZE * ours.GROUP_SIZE // 2,
            gradient_accumulation_steps=2,
            num_generations=ours.GROUP_SIZE,
            max_completion_length=ours.MAX_TOKENS,
            loss_type="dapo",
            epsilon_high=0.28,
            learning_rate=ours.LEARNING_RATE,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(ours.rows("train"))
        GRPOTrainer(ours.MODEL, judge, settings, data, callbacks=[Evaluate()]).train()


if __name__ == "__main__":
    main(int(sys.argv[1]))
