"""From a batch to new weights.

The update is the same for any number of ranks and any size of micro-batch. A loss or a gradient
that is not finite raises on every rank, before the optimizer takes it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rolloutd import Batch, Tensors, losses
from rolloutd.client.weights.unwrapping import reshard
from rolloutd.config import Config
from rolloutd.config.train import Train
from rolloutd.errors import Error
from rolloutd.trainer import policy
from rolloutd.trainer.ranks import Ranks

_MOMENTS = "exp_avg", "exp_avg_sq"


def learning_rate(settings: Train, step: int) -> float:
    """It rises over the warm-up, and would reach 0 one step after the last."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.learning_rate * shares[settings.schedule]


class Learner:
    def __init__(self, config: Config, settings: Train, ranks: Ranks) -> None:
        self._settings, self._ranks = settings, ranks
        self.processor = policy.load_processor(config)
        images = self.processor is not None
        first = policy.load_model(config, settings, images=images)
        lora = settings.lora and [settings.lora.rank, settings.lora.alpha, *settings.lora.modules]
        # What `state` has no meaning without, by the config's key.
        self.basis = {"model": policy.digest(first), "train.lora": lora}
        self.model = policy.prepare(first, settings, ranks, images=images, frozen=False)
        self._reference = None
        if settings.kl_weight:
            first = policy.load_model(config, settings, images=images)
            self._reference = policy.prepare(first, settings, ranks, images=images, frozen=True)
        self._packed = policy.should_pack(self.model, settings, ranks.device, images=images)
        self._shares_prefixes = (
            settings.share_prefixes
            and not (self._packed or images)
            and losses.can_share_prefixes(self.model)
        )
        reshard(self.model)
        self._trained = {n: own for n, own in self.model.named_parameters() if own.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._trained.values(),
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=ranks.device.type == "cpu" or None,  # There, torch's default is 20 times slower.
        )
        for own in self._trained.values():  # A checkpoint is loaded in place, so these must exist.
            moments = {name: torch.zeros_like(own) for name in _MOMENTS}
            self._optimizer.state[own] = {"step": torch.tensor(0.0), **moments}

    def state(self) -> dict[str, Tensor]:
        """All that training changes, as the tensors themselves. Settings come from the config."""
        return {
            f"{name}/{key}": tensor
            for name, own in self._trained.items()
            for key, tensor in {"value": own.detach(), **self._optimizer.state[own]}.items()
        }

    def move_to(self, device: torch.device) -> None:
        for model in filter(None, (self.model, self._reference)):
            model.to(device)
        for state in self._optimizer.state.values():
            state.update({name: state[name].to(device) for name in _MOMENTS})
        torch.cuda.empty_cache()

    def learn(self, batch: Batch, temperatures: Mapping[str, float]) -> dict[str, float]:
        """`temperatures` are by task. Gives the means of the mini-batches' metrics."""
        settings = self._settings
        rollouts = [(group, rollout) for group in batch.groups for rollout in group.rollouts]
        by_rollout = {own.rollout_id: temperatures[group.task_name] for group, own in rollouts}
        sequences = [one for _, rollout in rollouts for one in rollout.sequences]
        longest = max((len(s.prompt_ids) + len(s.response_ids) for s in sequences), default=0)
        # One long rollout must not end the run, so it raises the limit for its batch.
        limit = max(settings.micro_batch_tokens, self._ranks.largest(longest))
        steps = [
            mini.micro_batches(limit, packed=self._packed, advantages=settings.advantages)
            for mini in batch.mini_batches(settings.mini_batches)
        ]

        def score(model: Any, part: Tensors) -> losses.Scores:
            own = [by_rollout.get(number, 1.0) for number in part.rollout_ids.tolist()]
            options = {"processor": self.processor, "share_prefixes": self._shares_prefixes}
            return losses.score(model, part, temperature=own, **options)

        @torch.no_grad()
        def fixed(model: Any, steps: list[list[Tensors]]) -> dict[Tensors, Tensor]:
            parts = [part for parts in steps for part in parts]
            found = {part: score(model, part.to_torch(device)).logprobs for part in parts}
            reshard(model)
            return found

        device, rate = self._ranks.device, learning_rate(settings, batch.train_step)
        # The first mini-batch meets the weights as they are now, so it needs no pass of its own.
        proximal = fixed(self.model, steps[1:]) if settings.correction else {}
        reference = fixed(self._reference, steps) if self._reference else {}
        metrics = []
        for parts in steps:
            sums: dict[str, Any] = defaultdict(float)
            for part in parts:
                own = part.to_torch(device)
                scores = score(self.model, own)
                loss = self._loss(scores, own, proximal.get(part), reference.get(part))
                (loss.value * self._ranks.world).backward()  # FSDP2 averages over the ranks.
                for name, value in loss.metrics.items():
                    sums[name] += value
            metrics.append(self._update(self._ranks.sums(sums), rate, batch.train_step))
        means = {name: fmean(own[name] for own in metrics) for name in metrics[0]}
        return means | {"learning_rate": rate}

    def _loss(
        self,
        scores: losses.Scores,
        part: Tensors,
        proximal: Tensor | None,
        reference: Tensor | None,
    ) -> losses.Loss:
        settings = self._settings
        options: dict[str, Any] = {"clip": settings.clip} if settings.clip else {}
        if settings.correction:
            proximal = scores.logprobs.detach() if proximal is None else proximal
            weights = losses.importance_weights(proximal, part, **settings.correction.model_dump())
            options |= {"proximal": proximal, "weights": weights}
        options |= {"reference": reference, "kl_weight": settings.kl_weight}
        loss: losses.Loss = getattr(losses, settings.loss)(
            scores.logprobs, part, entropy=scores.entropy, **options
        )
        return loss

    def _update(self, metrics: dict[str, float], rate: float, step: int) -> dict[str, float]:
        found = torch.nn.utils.clip_grad_norm_(self._trained.values(), self._settings.max_grad_norm)
        norm = float(found.full_tensor() if isinstance(found, DTensor) else found)
        if not (math.isfinite(metrics["loss"]) and math.isfinite(norm)):
            raise Error(
                f"step {step} has a loss of {metrics['loss']} and a gradient of norm {norm}, so "
                "its weights were neither sent nor saved"
            )
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics | {"grad_norm": norm}
