"""Dynamo's real indexer beside our own `lookup`, with vLLM's real scheduler and no model."""

import contextlib
import itertools
import os
import random
from functools import partial
from unittest import mock

import pytest
from vllm.v1.engine.core import EngineCore

from kvfabric.control.routing import Manage, Prompt
from tests.cache.engines import Service
from tests.engines.dynamo.cluster import Module
from tests.engines.vllm.adapters import train
from tests.engines.vllm.stepped import SteppedEngine
from tests.engines.vllm.subscribing import hashing_on_a_thread  # noqa: F401
from tests.engines.vllm.test_scheduler import prompt_of
from tests.engines.vllm.test_weights import PROMPT, added, reused, settle, update
from tests.support import comes_to, eventually, free_port

pytestmark = pytest.mark.usefixtures("hashing_on_a_thread")

BLOCK, CHUNK = 16, 32
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def indexer():
    port = free_port()
    with Module("dynamo.indexer", port, "--port", port) as indexer:
        indexer.is_quiet = True
        indexer.wait_for("/health")
        yield indexer


class Indexed(SteppedEngine):
    """Registers with the indexer once it is up, as a deployment would have it."""

    def __init__(self, model, indexer, **settings):
        port = free_port()
        own = {"router": None, "events": f"tcp://*:{port}", "chunk_tokens": CHUNK}
        super().__init__(model, "kv_both", **own | settings)
        self.core = EngineCore.__new__(EngineCore)
        self.core.scheduler, self.core.model_executor = self.scheduler, mock.Mock()
        self._http, self._name = indexer.http, {"instance_id": next(_numbers), "model_name": "m"}
        place = {"endpoint": f"tcp://127.0.0.1:{port}", "block_size": BLOCK}
        self._http.post("/register", json=self._name | place).raise_for_status()
        eventually(lambda: self._status() == "active")

    def _status(self):
        workers = self._http.get("/workers").json()
        return next(w["status"] for w in workers if w["instance_id"] == self._name["instance_id"])

    def wait_until_heard(self):
        """The pool's events are lost until the indexer has subscribed. The tiers' come again."""
        probe = prompt_of(CHUNK + 1, "probe")
        settle(self, self.add(probe))
        comes_to(lambda: self.indexed(probe)[1], CHUNK)

    def close(self):
        self._http.post("/unregister", json=self._name)
        super().close()

    def indexed(self, prompt, salt=None, lora=None):
        """Return the tokens in the pool, in it or the host tier, and anywhere."""
        query = {"model_name": "m", "token_ids": prompt, "cache_salt": salt, "lora_name": lora}
        rows = self._http.post("/query", json=query).json()["instances"]
        row = rows.get(str(self._name["instance_id"]), {})
        return tuple(row.get(medium, 0) for medium in ("gpu", "cpu", "disk"))

    def looked_up(self, prompt, salt):
        job = Manage("", "lookup", Prompt(prompt, as_dynamo_sends(salt)))
        return {r["tier"]: r["tokens"] for r in self.worker.loop.run(self.worker.admin.handle(job))}


def as_dynamo_sends(salt):
    return salt and f"dynamo-cache-salt:{salt}"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
def test_the_indexer_agrees_with_lookup_through_saves_evictions_resets_and_restarts(
    model, indexer, tmp_path, seed
):
    """Two engines share a host's cache that is far too small, and a disk."""
    rng, prompts = random.Random(seed), []
    flags = "--host-cache=96KiB", f"--disk-cache={tmp_path}", "--disk-cache-size=400KiB"

    def new_prompt():
        old, salt = rng.choice([([], rng.choice([None, "a", "b"])), *prompts[-6:]])
        tokens = old[: rng.randrange(len(old) + 1)] + prompt_of(rng.randint(20, 160), rng.random())
        prompts.append((tokens[:250], salt))
        return prompts[-1]

    def by_lookup(engine, prompt, salt):
        tiers = engine.looked_up(prompt, salt)
        return [0, tiers.get("host", 0), max(tiers.values(), default=0)]

    def differences(engine):
        # The indexer also counts the blocks that a prompt shares with another's chunk.
        theirs = ([n // CHUNK * CHUNK for n in engine.indexed(*each)] for each in prompts)
        ours = (by_lookup(engine, *each) for each in prompts)
        return [pair for pair in zip(theirs, ours, strict=True) if pair[0] != pair[1]]

    def start():
        return Indexed(model, indexer, cache_service=service.name)

    with Service(*flags) as service, contextlib.ExitStack() as stack:
        engines = [start(), start()]
        stack.callback(lambda: [engine.close() for engine in engines])
        seen = set()
        for turn in range(1, 121):
            number, chance = rng.randrange(2), rng.random()
            engine = engines[number]
            if chance < 0.85:
                tokens, salt = new_prompt() if chance < 0.7 or not prompts else rng.choice(prompts)
                settle(engine, engine.add(tokens, salt=as_dynamo_sends(salt)))
            elif chance < 0.95:
                assert engine.scheduler.reset_prefix_cache()
            else:
                engine.close()
                engines[number] = start()
            if turn == 70:
                service.kill()
                service.start()
            if turn % 20 == 0:
                # With an empty pool only its tiers count. It must then follow the other's saves.
                idle = engines[0]
                assert idle.scheduler.reset_prefix_cache()
                comes_to(partial(differences, idle), [])
                for _ in range(6):
                    tokens, salt = new_prompt()
                    settle(engines[1], engines[1].add(tokens, salt=as_dynamo_sends(salt)))
                comes_to(partial(differences, idle), [])
                seen |= {tuple(map(bool, by_lookup(idle, *each)[1:])) for each in prompts}
        assert seen == {(True, True), (False, True), (False, False)}, "each tier must have evicted"


@pytest.fixture
def two(model, indexer):
    with contextlib.ExitStack() as stack:
        made = (Indexed(model, indexer, host_cache="1MiB", loras=2, blocks=20) for _ in range(2))
        engines = [stack.enter_context(contextlib.closing(each)) for each in made]
        for engine in engines:
            engine.wait_until_heard()
        yield engines


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_salted_prompt_matches_on_every_worker_after_new_weights(two, tmp_path, change):
    name, prompt = "tuned" if change == "adapter" else None, PROMPT
    path = train(tmp_path / "tuned", 1)
    how = {"salt": as_dynamo_sends(change), "lora": name and [added(e, path) for e in two][-1]}

    def expect_of(engine, tokens):
        comes_to(lambda: engine.indexed(prompt, change, name), tokens)

    for engine in two:
        reused(engine, **how)
        expect_of(engine, (96, 96, 96))
    train(tmp_path / "tuned", 2)
    for engine in two:
        added(engine, path, load_inplace=True) if name else update(engine)
        expect_of(engine, (0, 0, 0))
    for engine in two:
        assert reused(engine, **how) == 0
        settle(engine, engine.add(prompt_of(170, "evicts the old blocks")))
        expect_of(engine, (96, 96, 96))
        assert engine.scheduler.reset_prefix_cache()
        expect_of(engine, (0, 96, 96))
