"""The simulator's radix tree, against a set of prefixes."""

import random

import numpy as np
import pytest

from rolloutd.simulator.cache import PrefixCache


def prefixes(sequences):
    return {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) + 1)}


@pytest.mark.parametrize("seed", range(5))
def test_it_counts_each_prefix_once_and_never_evicts_a_locked_one(seed):
    draw, cache, running, seen = random.Random(seed), PrefixCache(), [], []

    def found(ids):
        return ids[: cache.match("", np.array(ids))[1]]

    for _ in range(150):
        seen.append(ids := draw.choices((1, 2, 3), k=draw.randint(1, 6)))
        node, length = cache.match("", np.array(ids))
        cache.lock(node)
        running.append((ids, cache.insert(node, np.array(ids[length:]))))
        while len(running) > draw.randint(0, 5):
            cache.unlock(running.pop(draw.randrange(len(running)))[1])
        cache.shrink_to(limit := draw.randint(5, 30))

        assert cache.locked_tokens == len(prefixes(ids for ids, _ in running))
        assert cache.tokens == len(prefixes(map(found, seen))) <= max(limit, cache.locked_tokens)
        assert all(found(ids) == ids for ids, _ in running)


def test_namespaces_share_nothing():
    cache, ids = PrefixCache(), np.array([1, 2, 3])
    cache.insert(cache.match("one", ids)[0], ids)

    assert (cache.match("one", ids)[1], cache.match("other", ids)[1]) == (3, 0)
