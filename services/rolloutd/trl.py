"""Lets TRL's `GRPOTrainer` generate through rolloutd."""

import os
import shutil
from pathlib import Path
from typing import Any

from rolloutd.client import Client
from rolloutd.errors import InvalidRequest

__all__ = ["RolloutFunc"]


class RolloutFunc:
    """Give one to `GRPOTrainer` as `rollout_func`, in every process.

    Its first call empties the run. Each call brings the workers to the trainer's weights, and
    generates with the task's sampling settings, so keep its temperature equal to TRL's. Rewards
    come from TRL's `reward_funcs`.

    Args:
        buffer: The run's client.
        task_name: None will do if the run has only one task.
        weights_dir: Where weights are written for the workers. None means inside `output_dir`.
    """

    def __init__(
        self,
        buffer: Client,
        task_name: str | None = None,
        *,
        weights_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._buffer = buffer
        self._task_name = task_name
        self._weights_dir = weights_dir
        self._batches = 0  # TRL calls once for several steps, and for evaluations too.
        self._written: list[Path] = []

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL has already repeated each prompt, and wants one completion for each entry."""
        from accelerate.utils import gather_object

        self._bring_weights(trainer)
        # TRL gives plain text to the model as it is, with no chat template.
        encode = trainer.processing_class.encode
        by_process = gather_object([[encode(p) if isinstance(p, str) else p for p in prompts]])
        self._batches += 1
        batch = self._buffer.produce_batch(
            train_step=self._batches,
            prompts=[prompt for own in by_process for prompt in own],
            task_name=self._task_name,
            group_size=1,
        )
        first = sum(map(len, by_process[: trainer.accelerator.process_index]))
        groups = batch.groups[first : first + len(prompts)]
        arrays = {
            "completion_ids": "response_ids",
            "logprobs": "logprobs",
            "env_mask": "response_mask",
        }
        return {"prompt_ids": [group.prompt_ids.tolist() for group in groups]} | {
            key: [getattr(group.rollouts[0], name).tolist() for group in groups]
            for key, name in arrays.items()
        }

    def _bring_weights(self, trainer: Any) -> None:
        if hasattr(trainer.accelerator.unwrap_model(trainer.model), "peft_config"):
            raise InvalidRequest(
                "a PEFT model saves only its adapter, which the workers cannot load"
            )
        root = Path(self._weights_dir or Path(trainer.args.output_dir, "rolloutd")).absolute()
        path = root / f"step-{trainer.state.global_step}"
        if path not in self._written:
            trainer.save_model(str(path), _internal_call=True)  # All processes, and with no upload.
            self._written.append(path)
        if trainer.accelerator.is_main_process:
            if self._batches:
                self._buffer.update_weights(model_step=self._batches, path=path)
            else:
                self._buffer.start(path=path, fresh=True)
            in_use = (str(path), *self._buffer.status().weights_paths)
            for old in [old for old in self._written if str(old) not in in_use]:
                shutil.rmtree(old)
                self._written.remove(old)
        trainer.accelerator.wait_for_everyone()
