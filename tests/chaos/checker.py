"""Judges a finished run from the trainer's journal and from Redis. It asks no service."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import redis

from rolloutd.simulator.model import Model, logprobs_of
from rolloutd.simulator.settings import Settings
from rolloutd.v1.rollout_pb2 import Group
from tests.chaos.world import MAX_TOKENS, ROWS, prompt_of
from tests.support.audit import audit

EOS = 2
MODEL = Model(Settings(), None)
PREFIX = "rolloutd:{chaos}:"


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    batches: int = 0
    delivered_tokens: int = 0
    accounted_tokens: int = 0  # Delivered, still held, or discarded as stale.


def read_journal(folder):
    by_step = defaultdict(list)
    for path in sorted((folder / "journal").iterdir()):
        by_step[int(path.name[:6])].append(json.loads(path.read_text()))
    return by_step


def check(folder, redis_url, max_staleness):
    found, seen, journal = Findings(), Counter(), read_journal(folder)
    if (folder / "errors").exists():
        found.problems += sorted(set((folder / "errors").read_text().splitlines()))
    for step, (batch, *repeats) in journal.items():
        if any(repeat["groups"] != batch["groups"] for repeat in repeats):
            found.problems.append(f"batch {step} was another when it was asked for again")
        found.batches += 1
        found.accounted_tokens += batch["discarded"]
        for group in batch["groups"]:
            seen[tuple(group["prompt"])] += 1
            for rollout in group["rollouts"]:
                found.delivered_tokens += len(rollout["response_ids"])
                faults = _faults(folder, group, rollout, oldest=step - 1 - max_staleness)
                found.problems += [f"batch {step}, prompt {group['prompt']}: {f}" for f in faults]
    found.accounted_tokens += found.delivered_tokens
    try:
        audit(redis_url, "chaos")
    except AssertionError as error:
        found.problems.append(f"Redis: {str(error).splitlines()[0]}")
    _account_for_prompts(found, seen, redis_url, last_step=max(journal))
    return found


def _faults(folder, group, rollout, oldest):
    ids, steps = np.array(rollout["response_ids"]), np.array(rollout["response_model_steps"])
    start, logprobs = len(group["prompt_ids"]), np.array(rollout["logprobs"])
    if not 0 < len(ids) == len(steps) == len(logprobs) == sum(rollout["response_mask"]):
        yield "its arrays differ in length"
        return
    ended = ids[-1] == EOS
    checks = {
        "it answers another prompt": group["prompt_ids"] == prompt_of(group["prompt"][1]),
        "it is cut off": ended or len(ids) == MAX_TOKENS,
        "its reward is for other tokens": rollout["reward"] == ids.sum() % 2,
        "it is too stale": steps.min() >= oldest,
        "its model steps go back": (np.diff(steps) >= 0).all(),
    }
    for step in np.unique(steps):
        weights, own = str(folder / (f"weights-{step}" if step else "model")), steps == step
        expected = MODEL.words(start, len(ids), rollout["session_id"], weights)
        expected[-1] = EOS if ended else expected[-1]
        checks[f"a token of step {step} is out of place"] = (ids == expected)[own].all()
        right = logprobs == logprobs_of(ids, start, weights)
        checks[f"a logprob of step {step} is wrong"] = right[own].all()
    yield from (fault for fault, holds in checks.items() if not holds)


def _account_for_prompts(found, seen, redis_url, last_step):
    """Each prompt that was drawn has been delivered once, or is still to be."""
    with redis.Redis.from_url(redis_url) as client:
        run = json.loads(client.get(f"{PREFIX}run"))
        task = run["tasks"]["default"]
        if run["train_step"] < last_step:
            found.problems.append(f"Redis has lost the batches after {run['train_step']}")
        batches = [json.loads(batch) for batch in client.hvals(f"{PREFIX}batches")]
        trained = {
            i for batch in batches if batch["train_step"] <= last_step for i in batch["group_ids"]
        }
        for record in map(json.loads, client.hvals(f"{PREFIX}groups")):
            if record["status"] in ("failed", "dropped"):
                found.problems.append(f"a group was given up: {record.get('error')}")
            stored = client.hget(f"{PREFIX}payload:{record['group_id']}", record["prompt"])
            if record["group_id"] not in trained and stored:
                prompt = Group.FromString(stored)
                seen[prompt.epoch, prompt.row] += 1
                found.accounted_tokens += sum(r.get("tokens", 0) for r in record["rollouts"])
    found.accounted_tokens += task["tally"]["discarded_tokens"]
    epoch, position = task["cursor"]["epoch"], task["cursor"]["position"]
    whole_epochs = {(earlier, row) for earlier in range(epoch) for row in range(ROWS)}
    found.problems += [f"prompt {prompt} was lost" for prompt in sorted(whole_epochs - set(seen))]
    found.problems += [f"prompt {prompt} was repeated" for prompt, n in seen.items() if n > 1]
    if len(seen) != len(whole_epochs) + position:
        found.problems.append(
            f"{len(whole_epochs) + position} prompts were drawn, and {len(seen)} found"
        )
