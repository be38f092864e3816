"""Lets TRL's `GRPOTrainer` generate through rolloutd."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

from rolloutd.client import Client
from rolloutd.core.columns import SAMPLING_MASK
from rolloutd.core.results import RunStatus, TaskStatus
from rolloutd.errors import Conflict, InvalidRequest

__all__ = ["RolloutFunc"]

log = logging.getLogger(__name__)


class RolloutFunc:
    """Give one to `GRPOTrainer` as `rollout_func`, in every process.

    Each call brings the workers to the trainer's weights, and generates with the task's `sampling`
    and TRL's `chat_template_kwargs`. Rewards come from TRL's `reward_funcs`.

    The first call raises `InvalidRequest` if TRL's sampling settings contradict the task's. It
    raises `Conflict` if the run is another trainer's, unless TRL has resumed a checkpoint.

    Args:
        buffer: The run's client.
        task_name: None will do if the run has only one task.
        weights_dir: Weights for the workers go to its folder `rolloutd`. None means `output_dir`.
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
        encode = getattr(trainer.processing_class, "tokenizer", trainer.processing_class).encode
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
        if any(SAMPLING_MASK in sequence.columns for sequence in sequences):
            raise InvalidRequest(
                "TRL scores each token over the whole vocabulary, and these logprobs are over a "
                "sampling mask. Remove sampling.keep_mask from the task."
            )
        arrays = {
            "completion_ids": "response_ids",
            "logprobs": "logprobs",
            "env_mask": "response_mask",
        }
        return {"prompt_ids": [sequence.prompt_ids.tolist() for sequence in sequences]} | {
            key: [getattr(sequence, name).tolist() for sequence in sequences]
            for key, name in arrays.items()
        }

    def _bring_weights(self, trainer: Any) -> None:
        """They go through a folder, since the workers may share the trainer's GPUs."""
        from rolloutd.client.weights.unwrapping import can_gather

        root = Path(self._weights_dir or trainer.args.output_dir, "rolloutd").absolute()
        path = root / f"step-{trainer.state.global_step}"
        is_main, is_new = trainer.accelerator.is_main_process, path not in self._written
        if not self._written:
            run = self._buffer.status()
            _agree_on_sampling(trainer, _task(run, self._task_name))
            self._batches = _last_batch(run, has_resumed=trainer.state.global_step > 0)
            self._save(trainer, path)
            if is_main:
                self._buffer.start(self._batches, path)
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
        self._written.add(path)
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


def _task(run: RunStatus, name: str | None) -> TaskStatus:
    if not name and len(run.tasks) == 1:
        (name,) = run.tasks
    if name not in run.tasks:
        raise InvalidRequest(f"task_name must be one of {', '.join(run.tasks)}, not {name!r}")
    return run.tasks[name]


def _last_batch(run: RunStatus, *, has_resumed: bool) -> int:
    """The step that this trainer's batches follow. A resumed trainer goes on after the run's."""
    if any(task.drawn_prompts or task.counts["completed"] for task in run.tasks.values()):
        cause = "has groups that TRL did not ask for"
    elif run.model_step and not has_resumed:
        cause = f"has been trained to step {run.model_step}, and TRL begins at step 0"
    else:
        return run.train_step if has_resumed else 0
    raise Conflict(f"the run '{run.run}' {cause}. To empty it, first call start(fresh=True).")


def _agree_on_sampling(trainer: Any, task: TaskStatus) -> None:
    """TRL scores tokens at its own temperature, and some of its losses divide by its own length."""
    args = trainer.args
    in_force = {  # By TRL's names, and with its values for "off".
        "temperature": task.temperature,
        "max_completion_length": task.max_tokens,
        "top_p": task.top_p,
        "top_k": task.top_k or 0,
        "min_p": 0,
        "repetition_penalty": 1,
    }
    asked = {name: getattr(args, name) for name in in_force}
    differences = [
        f"{name}={in_force[name]} in place of {value}"
        for name, value in asked.items()
        if value not in (None, in_force[name])
        and (name == "temperature" or value != getattr(type(args), name))
    ]
    if differences:
        raise InvalidRequest(
            f"the task would not sample as GRPOConfig says. Set {', '.join(differences)} in "
            "GRPOConfig, or change the task's sampling."
        )
    if args.max_completion_length not in (None, task.max_tokens):
        log.warning(
            "max_completion_length is TRL's default, so the task's max_tokens, %d, replaces it",
            task.max_tokens,
        )
    args.max_completion_length = trainer.max_completion_length = task.max_tokens
