"""Lets TRL's `GRPOTrainer` generate through rolloutd."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from rolloutd.client import Client
from rolloutd.core.group import Rollout
from rolloutd.errors import InvalidRequest

__all__ = ["RolloutFunc"]


class RolloutFunc:
    """Give one to `GRPOTrainer` as `rollout_func`, in every process.

    Its first call empties the run. Each call brings the workers to the trainer's weights, and
    generates with the task's sampling settings, so keep its temperature equal to TRL's. TRL's
    `chat_template_kwargs` apply, and so does a `max_completion_length` other than its default.
    Rewards come from TRL's `reward_funcs`.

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
        self._written: set[Path] = set()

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
            chat_template_kwargs=trainer.args.chat_template_kwargs,
        )
        first = sum(map(len, by_process[: trainer.accelerator.process_index]))
        groups = batch.groups[first : first + len(prompts)]
        if any(len(group.rollouts[0].sequences) > 1 for group in groups):
            raise InvalidRequest("TRL takes one sequence for each prompt, but the agent made more")
        sequences = [group.rollouts[0].sequences[0] for group in groups]
        if any(sequence.images for sequence in sequences):
            raise InvalidRequest("TRL takes no images from a rollout function, and these have some")
        limit = _length_limit(trainer.args, [group.rollouts[0] for group in groups])
        arrays = {
            "completion_ids": "response_ids",
            "logprobs": "logprobs",
            "env_mask": "response_mask",
        }
        return {"prompt_ids": [sequence.prompt_ids.tolist() for sequence in sequences]} | {
            key: [getattr(sequence, name)[:limit].tolist() for sequence in sequences]
            for key, name in arrays.items()
        }

    def _bring_weights(self, trainer: Any) -> None:
        """They go through a folder, since the workers may share the trainer's GPUs."""
        from rolloutd.client.weights.unwrapping import can_gather

        root = Path(self._weights_dir or Path(trainer.args.output_dir, "rolloutd")).absolute()
        path = root / f"step-{trainer.state.global_step}"
        is_main, is_new = trainer.accelerator.is_main_process, path not in self._written
        self._written.add(path)
        if not self._batches:
            self._save(trainer, path)
            if is_main:
                self._buffer.start(path=path, fresh=True)
        elif is_new and can_gather(trainer.model):
            if is_main or trainer.is_fsdp_enabled:
                self._buffer.update_weights(
                    model_step=self._batches, model=trainer.model, path=path
                )
        else:
            if is_new:
                self._save(trainer, path)
            if is_main:
                self._buffer.update_weights(model_step=self._batches, path=path)
        if is_main:
            in_use = (str(path), *self._buffer.status().weights_paths)
            for old in [old for old in self._written if str(old) not in in_use]:
                shutil.rmtree(old)
                self._written.remove(old)
        trainer.accelerator.wait_for_everyone()

    def _save(self, trainer: Any, path: Path) -> None:
        """Every process calls this."""
        from rolloutd.client.weights.folders import write_folder
        from rolloutd.client.weights.models import ModelWeights
        from rolloutd.client.weights.unwrapping import can_gather

        is_peft = hasattr(trainer.accelerator.unwrap_model(trainer.model), "peft_config")
        lora = self._buffer.status().lora
        if can_gather(trainer.model):
            weights = ModelWeights(trainer.model)
            if weights.is_sharded or trainer.accelerator.is_main_process:
                weights.on_first_rank(lambda: write_folder(weights, path, lora=lora))
        elif is_peft and not lora:
            raise InvalidRequest(
                "a peft model cannot be merged under FSDP1 or ZeRO-3; use FSDP2, or inference.lora"
            )
        else:
            trainer.save_model(str(path), _internal_call=True)  # That flag keeps it from uploading.


def _length_limit(args: Any, rollouts: list[Rollout]) -> int | None:
    """Where to cut the completions. TRL's default does not override the task's `max_tokens`."""
    limit: int | None = args.max_completion_length
    if limit is None:
        return None
    is_default = limit == type(args).max_completion_length
    if any(len(rollout.sequences[0].response_ids) > limit for rollout in rollouts):
        fate = (
            "They are kept whole, as that is TRL's default" if is_default else "The rest is wasted"
        )
        warnings.warn(
            f"completions run past max_completion_length, {limit}. {fate}. Set it and the task's "
            "sampling.max_tokens to one value.",
            stacklevel=3,
        )
    elif not is_default and any(
        rollout.finish_reason == "length" and len(rollout.sequences[0].response_ids) < limit
        for rollout in rollouts
    ):
        warnings.warn(
            f"sampling.max_tokens ends completions before max_completion_length, {limit}",
            stacklevel=3,
        )
    return None if is_default else limit
