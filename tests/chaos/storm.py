"""Requests under seeded kills, freezes, partitions and cancels, through two routers.

With `--caches`, two hosts each have a cache that their workers share, and that is struck too.
It exits 1 unless all is well.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter

import aiohttp

from kvfabric.scheduler import Placement
from tests.chaos.checkable import CONTEXT, expected_tokens
from tests.chaos.network import Network
from tests.chaos.rig import CACHE, Rig
from tests.models import SMOLLM, reference_tokens, save_tiny_model

HANG_S, SETTLE_S = 90, 12
MOST_EXTRA_FAULTS = 100
SURVIVORS = ("prefill-0", "decode-0")  # never killed, so that a leak in them would add up
MOST_GROWTH_MIB, MOST_NEW_DESCRIPTORS = 32, 8


class SameHost:
    """For lanes that stay within a host."""

    def place(self, request, prefillers, decoders):
        decoder = min(decoders, key=lambda each: each.decoding)
        near = (each.id for each in prefillers if each.id[-1] == decoder.id[-1])
        return Placement(next(near, None), decoder.id)


class Borrowing:
    """Pays no heed to where a prefix is, so that it is often on the other host."""

    def place(self, request, prefillers, decoders):
        prefiller = random.choice(prefillers).id if prefillers else None
        return Placement(prefiller, random.choice(decoders).id, fetch=True)


class Storm:
    def __init__(self, rig, options, shares_hosts):
        self.rig, self.options, self.shares_hosts = rig, options, shares_hosts
        self.rng, self.tally, self.faults = random.Random(options.seed), Counter(), Counter()
        self.requests, self.answers, self.is_over = set(), [], False
        self.router_kills, self.serving = 0, list(rig.routers)
        self.is_long = options.handoffs >= 5000  # a short run is still warming up, and so grows

    def prompt(self):
        """Half of them share a prefix, and so meet the pools' and the tiers' caches."""
        longest = 40 if self.options.real_model else 400
        rng, shared = self.rng, random.Random(self.rng.randrange(200))
        prefix = shared.choices(range(256), k=shared.randrange(longest) * rng.randrange(2))
        return prefix + rng.choices(range(256), k=rng.randrange(2, longest))

    async def ask(self, http):
        prompt, count = self.prompt(), self.rng.randrange(4, 9)
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "return_token_ids": True}
        router, kills = self.rng.choice(self.serving), self.router_kills
        try:
            url = f"{router.client.url}/v1/completions"
            async with http.post(url, json=body | {"stream": True}) as response:
                lines = [line async for line in response.content if b"{" in line]
        except aiohttp.ClientError:
            was_killed = router is not self.rig.router and self.router_kills > kills
            self.tally["lost with their router" if was_killed else "client errors"] += 1
            return
        if response.status == 429:  # A router that is starved of CPU sheds load, as it should.
            self.tally["turned away"] += 1
            await asyncio.sleep(0.2)
            return
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines]
        if "error" in chunks[-1]:
            print(chunks[-1])
            self.tally["client errors"] += 1
            return
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        receipt = chunks[-1]["kvfabric"]
        self.tally["handoffs"] += receipt["transferred_tokens"] > 0
        self.tally["recovered"] += bool(receipt["fallbacks"] or receipt["retries"])
        self.tally.update(f"hits: {place}" for place in receipt["hits"])
        self.tally.update(f"fell back: {cause}" for cause in receipt["fallback_causes"])
        self.answers.append((prompt, count, tokens))

    async def keep_asking(self, http):
        while not self.is_over:
            self.requests.add(request := asyncio.create_task(self.ask(http)))
            done, _ = await asyncio.wait([request], timeout=HANG_S)
            self.requests.remove(request)
            self.tally["hangs"] += not done
            if not request.cancel() and not request.cancelled():
                request.result()

    async def strike(self, role, rng):
        """One fault at a time in each pool, so that the other worker can always serve."""
        kind = rng.choice(["kill", "freeze", "partition", "cancel"])
        node = self.rig.nodes[f"{role}-{1 if kind == 'kill' else rng.randrange(2)}"]
        seconds = rng.choice([rng.uniform(0.05, 0.6)] * 3 + [rng.uniform(2, 4)])
        if kind == "partition" and self.shares_hosts and role == "prefill":
            return  # that would cut off a decoder too
        if kind == "cancel":
            for request in rng.sample(list(self.requests), min(len(self.requests), 4)):
                request.cancel()
        else:
            other = None  # a partition from everyone, or else from one prefiller
            if role == "decode" and not self.shares_hosts and rng.randrange(2):
                other = self.rig.nodes[f"prefill-{rng.randrange(2)}"].host
            begin, end = {
                "kill": (node.kill, node.start),
                "freeze": (node.freeze, node.thaw),
                "partition": (lambda: node.host.cut(other), lambda: node.host.mend(other)),
            }[kind]
            begin()
            await asyncio.sleep(seconds)
            end()
            async with asyncio.timeout(HANG_S):
                while not await asyncio.to_thread(self.rig.answers, node.name):
                    await asyncio.sleep(0.05)
        self.faults[kind] += 1

    async def keep_striking_a_router(self):
        """It is always the second. A load balancer would send it nothing until it is ready."""
        rng, router = random.Random(f"{self.options.seed} router"), self.rig.routers[1]
        while not self.is_over:
            await asyncio.sleep(rng.uniform(0.5, 4))
            if self.router_kills <= self.tally["router freezes"]:
                self.serving.remove(router)
                self.router_kills += 1
                router.kill()
                router.start()
                await asyncio.to_thread(router.client.wait_for, *self.rig.nodes)
                self.serving.append(router)
            else:
                self.tally["router freezes"] += 1
                router.freeze()
                await asyncio.sleep(rng.uniform(0.1, 4))
                router.thaw()

    async def keep_striking_a_cache(self, cache):
        """With so many requests under way, that falls into the middle of loads and saves."""
        rng = random.Random(f"{self.options.seed} {cache.name}")
        while not self.is_over:
            await asyncio.sleep(rng.uniform(1, 5))
            kind, begin, end = rng.choice(
                [("kills", cache.kill, cache.start), ("freezes", cache.freeze, cache.thaw)]
            )
            begin()
            await asyncio.sleep(rng.choice([rng.uniform(0.05, 0.6), rng.uniform(2, 4)]))
            end()
            self.tally[f"cache {kind}"] += 1
            async with asyncio.timeout(HANG_S):
                while not getattr(await asyncio.to_thread(self.rig.look_at, cache), "engines", 0):
                    await asyncio.sleep(0.1)

    def enough(self, faults):
        """A few faults can all be too brief to harm a request, and such a run proves nothing."""
        return faults if self.tally["recovered"] else faults + MOST_EXTRA_FAULTS

    async def keep_striking(self, role, faults, handoffs):
        rng = random.Random(f"{self.options.seed} {role}")
        while self.faults.total() < self.enough(faults) or self.tally["handoffs"] < handoffs:
            # In step with the handoffs, so that faults fall on a busy cluster throughout.
            await asyncio.sleep(rng.uniform(0.02, 0.1))
            if self.tally["handoffs"] >= self.faults.total() * handoffs / faults:
                await self.strike(role, rng)

    async def rage(self, share):
        """Until that share of the run is done. Returns what the survivors hold once it is calm."""
        goals, self.is_over = (self.options.faults * share, self.options.handoffs * share), False
        async with (
            aiohttp.ClientSession(read_bufsize=1 << 20) as http,
            asyncio.TaskGroup() as tasks,
        ):
            for _ in range(4 if self.options.real_model else 24):
                tasks.create_task(self.keep_asking(http))
            tasks.create_task(self.keep_striking_a_router())
            for cache in self.rig.caches:
                tasks.create_task(self.keep_striking_a_cache(cache))
            await asyncio.gather(
                *(self.keep_striking(role, *goals) for role in ("prefill", "decode"))
            )
            self.is_over = True
        self.rig.wait_until_whole()
        for _ in range(SETTLE_S):  # until the leases and the lines of the dead have run out
            if self.is_long or self.blocks_in_use() or self.slab_in_use():
                await asyncio.sleep(1)
        self.open_every_line()
        await asyncio.sleep(1)
        nodes = self.rig.router, *(self.rig.nodes[name] for name in SURVIVORS)
        return [node.footprint() for node in nodes if self.is_long]

    def open_every_line(self):
        """Any worker may have fetched from any other, and each line holds descriptors."""
        for source, target in itertools.permutations(self.rig.nodes, 2):
            prefix = {"tokens": self.rng.choices(range(256), k=16), "worker": source}
            self.rig.cache.pin(**prefix)
            self.rig.cache.unpin(all=True)
            self.rig.cache.move(**prefix, to_worker=target)

    def blocks_in_use(self):
        return sum(worker["blocks"]["in_use"] for worker in self.rig.workers().values())

    def slab_in_use(self):
        return sum(self.rig.look_at(cache).busy_bytes for cache in self.rig.caches)

    def is_wrong(self, prompt, count, tokens):
        if self.options.real_model:
            return tokens != reference_tokens(SMOLLM, prompt, count)
        return tokens != expected_tokens(prompt, count)

    def run(self):
        started = time.monotonic()
        count = self.options.stages if self.is_long else 1
        stages = [asyncio.run(self.rage((at + 1) / count)) for at in range(count)]
        harm = {
            "wrong answers": sum(itertools.starmap(self.is_wrong, self.answers)),
            "leaked blocks": self.blocks_in_use(),
            "leaked bytes of slots": self.slab_in_use(),
            "hangs": self.tally["hangs"],
            "client errors": self.tally["client errors"],
            "tracebacks": self.rig.output().count("Traceback"),
        }
        print(f"  {self.tally['handoffs']} handoffs in {time.monotonic() - started:.0f} s")
        print(f"  {self.faults.total()} faults {dict(self.faults)}")
        print(
            f"  {self.tally['recovered']} requests recovered, {self.tally['turned away']} got 429"
        )
        lost, freezes = self.tally["lost with their router"], self.tally["router freezes"]
        print(f"  a router had {freezes} freezes and {self.router_kills} kills, which cost {lost}")
        if self.rig.caches:
            kinds = "cache", "hits", "fell back"
            print(
                " ", {what: n for what, n in sorted(self.tally.items()) if what.startswith(kinds)}
            )
            assert self.tally["hits: host"] and self.tally["hits: peer"]
        print(f"  {harm}")
        assert not any(harm.values()) and self.tally["recovered"]
        for name, *footprints in zip(("router", *SURVIVORS), *stages, strict=False):
            print(
                f"  {name}:", ", then ".join("{:.0f} MiB, {} files".format(*f) for f in footprints)
            )
            for then, now in itertools.pairwise(footprints):
                assert now[0] - then[0] < MOST_GROWTH_MIB
                assert now[1] - then[1] <= MOST_NEW_DESCRIPTORS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transports", nargs="+")
    parser.add_argument("--handoffs", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--stages", type=int, default=2, help="after each, memory is measured")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real-model", action="store_true")
    parser.add_argument("--caches", action="store_true")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        model = SMOLLM if options.real_model else save_tiny_model(folder)
        for transport in options.transports:
            print(transport)
            shares_hosts = transport.endswith(("mapped", "cma"))
            policy = "tests.chaos.storm:SameHost" if shares_hosts else "cost"
            if options.caches:
                shares_hosts, policy = True, "tests.chaos.storm:Borrowing"
            with (
                Network() as network,
                Rig(network, model, f"--policy={policy}", checkable=not options.real_model) as rig,
            ):
                flags = [f"--transport={transport}", "--host-cache=16MiB", "--kv-memory=128MiB"]
                # Pins may only take what the pool has beyond one whole context.
                flags.append(f"--max-model-len={CONTEXT}")
                flags += ["--chunk-tokens=32", f"--cache-service={CACHE}"] * options.caches
                rig.add_router()
                for number in range(2):
                    host = network.host()
                    if options.caches:
                        rig.add_cache(host, f"--transport={transport}", "--host-cache=32MiB")
                    rig.add(f"prefill-{number}", *flags, host=host)
                    rig.add(f"decode-{number}", *flags, host=host if shares_hosts else None)
                rig.start().wait_until_whole()
                Storm(rig, options, shares_hosts).run()


if __name__ == "__main__":
    main()
