"""What a hit saves and what the cache costs, on the real model."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.experiments.timing import ALL_CORES, interleaved, real_cluster, timed
from kvfabric.scheduler import Placement
from tests.cache.entries import SECRET
from tests.models import random_prompt
from tests.redis_server import RedisServer


class Chosen:
    """A prompt of 2,057 tokens goes to the second worker, which fetches its prefix."""

    def place(self, request, prefillers, decoders):
        return Placement(None, decoders[request.prompt_tokens == 2057].id, fetch=True)


def hits():
    prefix = random_prompt(2048, 0)

    def first_token(place, run):
        """From the request until its first token, which is the whole answer."""
        tier = "pool" if place == "peer" else place
        cluster.cache.pin(tokens=prefix, tier=tier or "host", worker="decode-0")
        cluster.cache.clear(all=True)
        cluster.cache.unpin(all=True)
        if tier in ("pool", "host"):
            cluster.cache.clear(tier="disk", all=True)
        prompt = prefix + random_prompt(8 + (place == "peer"), run)
        salt = {} if place else {"cache_salt": f"afresh {run}"}
        seconds, (_, receipt, _) = timed(cluster.complete, prompt, 1, **salt)
        assert receipt["hits"] == ({place: 2048} if place else {}), receipt
        answers.setdefault(run, set()).add(tuple(cluster.complete(prompt[:2056], 8, **salt)[0]))
        return seconds

    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        tiers = ["--disk-cache", folder, "--redis", redis.url, "--policy", f"{__name__}:Chosen"]
        env, answers = {"KVFABRIC_SECRET": SECRET, "PYTHONPATH": ".", **ALL_CORES}, {}
        with real_cluster("--prefill=0", "--decode=2", *tiers, env=env) as cluster:
            places = [None, "host", "peer", "disk", "redis"]
            times = interleaved({place: partial(first_token, place) for place in places}, 3)
    for place, seconds in times.items():
        print(
            f"  {place or 'recomputed'}: {seconds * 1e3:.0f} ms, {times[None] / seconds:.0f} times"
        )
    print(f"  the same tokens: {all(len(each) == 1 for each in answers.values())}")


def documents():
    """Three clients ask about five documents, of which the pool holds three."""

    def ask(cluster, output, document):
        prompt = random_prompt(2048, document) + random_prompt(16, next(seeds))
        return cluster.complete(prompt, output, ignore_eos=True)

    def seconds_each(cluster, output, numbers):
        with ThreadPoolExecutor(3) as clients:
            seconds, _ = timed(list, clients.map(partial(ask, cluster, output), numbers))
        writing, _ = timed(cluster.cache.clear, tokens=[256])  # which waits for the writes
        return (seconds + writing) / len(numbers)

    flags, seeds = ["--prefill=0", "--kv-memory=290MiB"], itertools.count(100)
    with (
        tempfile.TemporaryDirectory() as folder,
        real_cluster(*flags, "--host-cache=0", env=ALL_CORES) as off,
        real_cluster(*flags, "--disk-cache", folder, env=ALL_CORES) as on,
    ):
        for cluster in (off, on):
            cluster.complete(random_prompt(300, 99))
        first_reading = {
            "off": lambda run: seconds_each(off, 4, [run]),
            "on": lambda run: seconds_each(on, 4, [run]),
        }
        times = interleaved(first_reading, 9)
        print(f"  no reuse: {times}; the cache costs {times['on'] / times['off'] - 1:.1%}")
        turns = itertools.cycle(range(4, 9))
        for output, count in ((4, 15), (64, 3)):
            questions = {
                "off": lambda _, n=output: seconds_each(off, n, [next(seeds) for _ in range(3)]),
                "on": lambda _, n=output, k=count: seconds_each(
                    on, n, [*itertools.islice(turns, k)]
                ),
            }
            times = interleaved(questions, 3)
            print(f"  {output} output tokens: {times}; {times['off'] / times['on']:.1f} times")


MEASUREMENTS = hits, documents
