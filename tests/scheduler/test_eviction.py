import random
from collections import OrderedDict

from kvfabric.kv.pool import BlockPool

CAPACITY = 400


def conversations(loyal_share):
    """Most prompts never come back. Those that do, come back again and again."""
    rng, turns = random.Random(0), []
    for user in range(4000):
        at = float(user)
        for turn in range(8 if rng.random() < loyal_share else 1):
            turns.append((at, [(user, block) for block in range(4 + turn)]))
            at += rng.expovariate(1 / 40)
    return [keys for _, keys in sorted(turns)]


def our_hits(prompts):
    pool, hits = BlockPool(CAPACITY), 0
    for keys in prompts:
        with pool.reserve(len(keys), keys) as blocks:
            hits += blocks.reused
            blocks.publish(keys)
    return hits


def lru_hits(prompts):
    cache, hits = OrderedDict(), 0
    for keys in prompts:
        hits += next((at for at, key in enumerate(keys) if key not in cache), len(keys))
        for key in reversed(keys):
            cache[key] = cache.pop(key, None)
        while len(cache) > CAPACITY:
            cache.popitem(last=False)
    return hits


def test_it_beats_lru_when_conversations_come_back():
    prompts = conversations(0.1)
    assert our_hits(prompts) > 1.1 * lru_hits(prompts)


def test_it_keeps_up_with_lru_when_a_second_use_is_the_last():
    prompts = [[(n - lag, block) for block in range(4)] for n in range(4000) for lag in (0, 40)]
    assert our_hits(prompts) >= 0.9 * lru_hits(prompts) > 0
