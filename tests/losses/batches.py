"""Small random batches, and a policy that is only a table of logprobs."""

import numpy as np
import torch

import rolloutd


def random_groups(count, *, most_sequences=1, steps=(0,), seed=0):
    """A tool wrote some tokens. `steps` are those of the others. Most rollouts are short."""
    draw = np.random.default_rng(seed)

    def sequence():
        length = int(draw.integers(2, 8))
        sampled = np.append(draw.random(length - 1) < 0.8, True)
        own = np.append(np.sort(draw.choice(steps, length - 1)), max(steps))
        return rolloutd.Sequence(
            prompt_ids=draw.integers(3, 99, draw.integers(1, 4)),
            response_ids=draw.integers(3, 99, length),
            logprobs=draw.uniform(-1.5, -0.5, length) * sampled,
            response_model_steps=np.where(sampled, own, -1),
            response_mask=sampled.astype(int),
        )

    def rollout():
        sequences = [sequence() for _ in range(draw.integers(most_sequences) + 1)]
        return rolloutd.Rollout(sequences=sequences, reward=draw.random())

    return [
        rolloutd.Group(prompt_ids=[5], rollouts=[rollout() for _ in range(draw.integers(2, 4))])
        for _ in range(count)
    ]


def batch_of(groups):
    plain = {"train_step": 1, "model_step": 0, "replayed": False, "short": False}
    return rolloutd.Batch(groups=groups, stats=None, **plain)


def table(seed):
    """A logprob for each token id."""
    return torch.rand(99, generator=torch.Generator().manual_seed(seed)) - 1.5


def looked_up(logprobs, part):
    """With NaN wherever a loss must not read."""
    return logprobs[part.input_ids] + torch.where(part.loss_mask == 0, torch.nan, 0)
