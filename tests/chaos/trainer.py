"""A trainer that may be killed at any moment. It writes down every batch and error that it gets.

python -m tests.chaos.trainer ADDRESSES
"""

import json
import sys
import time
from pathlib import Path

import rolloutd

BATCH_SIZE = 6
ARRAYS = ("prompt_ids", "response_ids", "logprobs", "response_mask", "response_model_steps")


def write_down(step, batch):
    content = {"at": time.monotonic(), "discarded": batch.stats.discarded_tokens}
    content["groups"] = describe(batch)
    Path("unfinished").write_text(json.dumps(content))
    Path("unfinished").rename(f"journal/{step:06}-{time.monotonic_ns():020}.json")


def describe(batch):
    return [
        {
            "prompt": [group.task_name, group.epoch, group.row],
            "attempts": group.attempts,
            "rollouts": [describe_rollout(rollout) for rollout in group.rollouts],
        }
        for group in batch.groups
    ]


def describe_rollout(rollout):
    arrays = [{n: getattr(one, n) for n in ARRAYS} | one.columns for one in rollout.sequences]
    sequences = [{name: array.tolist() for name, array in own.items()} for own in arrays]
    facts = {name: getattr(rollout, name) for name in ("session_id", "reward", "metadata", "turns")}
    return {"sequences": sequences} | facts


def update(buffer, step, weights):
    """If the only worker that is up hangs in its load, the call is rightly refused."""
    while True:
        try:
            return buffer.update_weights(model_step=step, path=weights)
        except rolloutd.WeightsRejected as error:
            if "load_timeout_s" not in str(error):
                raise


def train(buffer, step):
    write_down(step, buffer.produce_batch(batch_size=BATCH_SIZE, train_step=step))
    weights = Path(f"weights-{step}")
    weights.mkdir(exist_ok=True)
    (weights / "model.safetensors").touch()
    update(buffer, step, weights)
    if step % 5 == 0:
        buffer.save(f"step-{step}")
    # Whatever has struck since, the batch must still be there, and be the same.
    write_down(step, buffer.produce_batch(batch_size=BATCH_SIZE, train_step=step))


def main():
    # It cannot know whether it got past its last batch, so it asks for that one again.
    step = max((int(path.name[:6]) for path in Path("journal").iterdir()), default=1)
    with rolloutd.Client(sys.argv[1], progress=False) as buffer:
        if step == 1 and buffer.status().model_step:  # It would pass for a trainer from scratch.
            step = 2
        while True:
            try:
                train(buffer, step)
            except rolloutd.Error as error:
                with Path("errors").open("a") as errors:
                    print(f"step {step}: {error!r}", file=errors)
                raise
            step += 1


if __name__ == "__main__":
    main()
