"""A data-parallel loop of your own, for any strategy. `rolloutd train` has far more built in.

    rolloutd up examples/grpo/run.yaml
    torchrun --nproc-per-node 2 examples/grpo/train.py --out runs/grpo

Kill it at any moment and start it again: it goes on from its newest checkpoint. Each rank appends a
line of JSON for each step to OUT/log-RANK.jsonl. A new OUT needs a new or an emptied run.
"""

import argparse
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import rolloutd
from rolloutd import losses
from rolloutd.training import resume_checkpoint, save_checkpoint


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="the workers must be able to read it"
    )
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the run's")
    parser.add_argument("--temperature", type=float, default=1.0, help="the tasks'")
    parser.add_argument("--broadcast", action="store_true", help="send weights with no folder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=6, help="in groups, over all ranks")
    parser.add_argument("--micro-batch-tokens", type=int, default=2048)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--clip", type=float, default=0.2)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--eval-every", type=int, default=2, help="0 for never")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    return parser.parse_args()


def train_step(
    model: Any, optimizer: Any, batch: rolloutd.Batch, settings: argparse.Namespace
) -> None:
    parts = batch.micro_batches(settings.micro_batch_tokens)
    for part in parts:  # Every rank has as many, so all reach the last one together.
        with nullcontext() if part is parts[-1] else model.no_sync():
            own = part.to_torch(model.device)
            scores = losses.score(model, own, temperature=settings.temperature)
            # The ratio is against the sampler, so it also corrects for staleness.
            loss = losses.dapo(scores.logprobs, own, clip=(settings.clip, settings.clip))
            (loss.value * dist.get_world_size()).backward()  # DDP averages over the ranks.
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def publish(buffer: rolloutd.Client, model: Any, step: int, folder: Path) -> None:
    """Gives the workers the weights, and deletes the folders that none of them needs any more."""
    buffer.update_weights(model_step=step, model=model, path=folder / f"update-{step}")
    for path in set(folder.glob("update-*")) - set(map(Path, buffer.status().weights_paths)):
        shutil.rmtree(path)


def model_steps(rollout: rolloutd.Rollout) -> set[int]:
    """Those of the sampled tokens."""
    return {step for one in rollout.sequences for step in one.response_model_steps if step >= 0}


def describe(batch: rolloutd.Batch) -> dict[str, Any]:
    rollouts = [rollout for group in batch.groups for rollout in group.rollouts]
    return {
        "prompts": [(group.epoch, group.row) for group in batch.groups],
        "rollouts": len(rollouts),
        "continued": sum(len(model_steps(rollout)) > 1 for rollout in rollouts),
        **batch.stats.as_dict(),
    }


def main() -> None:
    settings, on_gpu = read_arguments(), torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        settings.init_method,
        rank=rank,
        world_size=world,
        device_id=device if on_gpu else None,
    )
    out = settings.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    disable_progress_bar()
    policy: Any = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    model = DistributedDataParallel(policy.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.learning_rate)

    with (
        rolloutd.Client(settings.address, progress=rank == 0) as buffer,
        (out / f"log-{rank}.jsonl").open("a", buffering=1) as log,
    ):

        def finish_step(step: int, **entry: Any) -> None:
            if rank == 0 and settings.eval_every and step % settings.eval_every == 0:
                entry["held_out_reward"] = buffer.evaluate().metrics.reward_mean
            print(json.dumps({"step": step} | entry), file=log)
            if rank == 0:
                shown = ("reward_mean", "staleness_mean", "held_out_reward")
                print(
                    f"step {step}",
                    *(f"{key} {entry[key]:.2f}" for key in shown if key in entry),
                    sep="  ",
                )

        state: dict[str, Any] = {"buffer": buffer, "model": model, "optimizer": optimizer}
        done = resume_checkpoint(out / "checkpoints", **state)
        if not done:
            save_checkpoint(out / "checkpoints", 0, **state)  # For a kill before the next save.
            finish_step(0)
        dist.barrier()
        steps = {"first_step": done + 1, "last_step": settings.steps}
        for batch in buffer.batches(settings.batch_size, shard=(rank, world), **steps):
            train_step(model, optimizer, batch, settings)
            if rank == 0 and settings.broadcast:
                buffer.update_weights(model_step=batch.train_step, model=model)
            elif rank == 0:
                publish(buffer, model, batch.train_step, out / "weights")
            finish_step(batch.train_step, **describe(batch))
            if batch.train_step % settings.save_every == 0:
                save_checkpoint(out / "checkpoints", batch.train_step, **state)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
