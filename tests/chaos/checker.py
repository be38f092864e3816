"""Judges a finished run from the trainer's journal and from Redis. It asks no service."""

import contextlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import redis
from redis.exceptions import MovedError

from rolloutd.simulator.model import Model, logprobs_of
from rolloutd.simulator.settings import Settings
from rolloutd.v1.rollout_pb2 import Group
from tests.chaos.world import MAX_TOKENS, ROWS, TURN_TOKENS, prompt_of
from tests.support.audit import audit, unnamed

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


def check(folder, redis_urls, max_staleness):
    """`redis_urls` has each primary, and first the one with the records."""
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
            if group["attempts"]:
                found.problems.append(f"prompt {group['prompt']} expired, and was sampled again")
            for rollout in group["rollouts"]:
                found.delivered_tokens += sum(sum(s["response_mask"]) for s in rollout["sequences"])
                faults = _faults(folder, group, rollout, oldest=step - 1 - max_staleness)
                found.problems += [f"batch {step}, prompt {group['prompt']}: {f}" for f in faults]
    found.accounted_tokens += found.delivered_tokens
    try:
        audit(redis_urls[0], "chaos", redis_urls)
    except AssertionError as error:
        found.problems.append(f"Redis: {str(error).splitlines()[0]}")
    _account_for_prompts(found, seen, redis_urls, last_step=max(journal))
    return found


def leaked_pieces(redis_urls):
    """By key: what no record names. While a buffer runs, the answer may be out of date."""
    try:
        return unnamed(redis_urls[0], "chaos", redis_urls)
    except AssertionError as error:
        return {"Redis": str(error).splitlines()[0]}


def _piece(redis_urls, record, name):
    for url in redis_urls:
        with redis.Redis.from_url(url) as client, contextlib.suppress(MovedError):
            return client.hget(f"rolloutd:chaos:pieces:{record['key']}", name)
    return None


def _faults(folder, group, rollout, oldest):
    task, _, row = group["prompt"]
    sequences = [{name: np.array(one[name]) for name in one} for one in rollout["sequences"]]
    for one in sequences:
        if len({len(array) for name, array in one.items() if name != "prompt_ids"}) > 1:
            yield "its arrays differ in length"
            return
    own_checks = _checks_of_a_program if task == "programs" else _checks_of_an_answer
    checks = [*own_checks(folder, row, rollout, sequences).items()]
    if task == "graded":
        (one,) = sequences
        expected = logprobs_of(one["response_ids"], len(one["prompt_ids"]), _weights(folder, 0))
        checks.append(("a teacher's logprob is wrong", (one["teacher_logprobs"] == expected).all()))
    for one in sequences:
        checks += _checks_of_a_sequence(folder, one, oldest).items()
    yield from (fault for fault, holds in checks if not holds)


def _weights(folder, step):
    return str(folder / (f"weights-{step}" if step else "model"))


def _checks_of_a_sequence(folder, sequence, oldest):
    is_sampled, steps = sequence["response_mask"] == 1, sequence["response_model_steps"]
    checks = {
        "it is too stale": steps[is_sampled].min() >= oldest,
        "its model steps go back": (np.diff(steps[is_sampled]) >= 0).all(),
    }
    for step in np.unique(steps[is_sampled]):
        start, own = len(sequence["prompt_ids"]), is_sampled & (steps == step)
        expected = logprobs_of(sequence["response_ids"], start, _weights(folder, step))
        checks[f"a logprob of step {step} is wrong"] = (sequence["logprobs"] == expected)[own].all()
    return checks


def _checks_of_an_answer(folder, row, rollout, sequences):
    [sequence] = sequences
    prompt, ids = sequence["prompt_ids"].tolist(), sequence["response_ids"]
    steps, ended = sequence["response_model_steps"], ids[-1] == EOS
    checks = {
        "it answers another prompt": prompt == prompt_of(row),
        "it is cut off": ended or len(ids) == MAX_TOKENS,
        "it has masked tokens": sequence["response_mask"].all(),
        "its reward is for other tokens": rollout["reward"] == ids.sum() % 2,
    }
    for step in np.unique(steps):
        expected = MODEL.words(len(prompt), len(ids), rollout["session_id"], _weights(folder, step))
        expected[-1] = EOS if ended else expected[-1]
        checks[f"a token of step {step} is out of place"] = (ids == expected)[steps == step].all()
    return checks


def _checks_of_a_program(_folder, row, rollout, sequences):
    """The program writes down the replies that it got, which are compared with the tokens."""
    turns = [sequences[i]["response_ids"][start:end] for i, start, end in rollout["turns"]]
    replies = [[int(word[1:]) for word in text.split()] for text in rollout["metadata"]["replies"]]
    prompts = [one["prompt_ids"].tolist() for one in sequences]
    trained = sum(one["response_mask"].sum() for one in sequences)
    return {
        "its sequences have other prompts": prompts
        == [[3, 100 + row, EOS, 4], [3, 8, replies[1][0], EOS, 4]],
        "the program got other turns": replies == [turn[turn != EOS].tolist() for turn in turns],
        "a turn is cut off": all(turn[-1] == EOS or len(turn) == TURN_TOKENS for turn in turns),
        "a token is not trained on once": trained == sum(map(len, turns)),
    }


def _account_for_prompts(found, seen, redis_urls, last_step):
    """Each prompt that was drawn has been delivered once, or is still to be."""
    with redis.Redis.from_url(redis_urls[0]) as client:
        run = json.loads(client.get(f"{PREFIX}run"))
        if run["train_step"] < last_step:
            found.problems.append(f"Redis has lost the batches after {run['train_step']}")
        batches = [json.loads(batch) for batch in client.hvals(f"{PREFIX}batches")]
        trained = {
            i for batch in batches if batch["train_step"] <= last_step for i in batch["group_ids"]
        }
        for record in map(json.loads, client.hvals(f"{PREFIX}groups")):
            if record["status"] in ("failed", "dropped"):
                found.problems.append(f"a group was given up: {record.get('error')}")
            stored = _piece(redis_urls, record, record["prompt"])
            if record["group_id"] not in trained and stored:
                prompt = Group.FromString(stored)
                seen[record["task_name"], prompt.epoch, prompt.row] += 1
                found.accounted_tokens += sum(r.get("tokens", 0) for r in record["rollouts"])
    found.problems += [f"prompt {prompt} was repeated" for prompt, n in seen.items() if n > 1]
    for name, task in run["tasks"].items():
        found.accounted_tokens += task["tally"]["discarded_tokens"]
        epoch, position = task["cursor"]["epoch"], task["cursor"]["position"]
        whole_epochs = {(name, earlier, row) for earlier in range(epoch) for row in range(ROWS)}
        own, drawn = {prompt for prompt in seen if prompt[0] == name}, epoch * ROWS + position
        found.problems += [f"prompt {prompt} was lost" for prompt in sorted(whole_epochs - own)]
        if len(own) != drawn:
            found.problems.append(f"{drawn} prompts of {name} were drawn, and {len(own)} found")
