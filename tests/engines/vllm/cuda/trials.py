"""Ways to move KV between engines. A wrong byte fails an assertion in the engine that reads it."""

import asyncio
import contextlib
import gc
import itertools
import random
import tempfile
from pathlib import Path

import msgspec

from kvfabric.control.routing import Lend, Prompt
from tests.engines.vllm.cuda.building import Built
from tests.engines.vllm.cuda.engine import Engine
from tests.engines.vllm.cuda.posing import MOST_RANKS
from tests.model_configs import save

_seeds = itertools.count()
_running = contextlib.ExitStack()
_engines = {}


def start(built, **settings):
    """Return a new engine, which runs until `stop`."""
    return _running.enter_context(contextlib.closing(Engine(built, **settings)))


def stop():
    _engines.clear()
    _running.close()
    gc.collect(1)


def folder_with(content):
    return save(Path(_running.enter_context(tempfile.TemporaryDirectory())), content)


def largest(folder, **options):
    """Build the model for as many ranks as vLLM lets it have."""
    ranks = MOST_RANKS
    while ranks > 1:
        with contextlib.suppress(ValueError, AssertionError, ZeroDivisionError):
            return Built(folder, ranks, **options)
        ranks //= 2
    return Built(folder, 1, shares_config=False, **options)


def prompt_for(*engines):
    """Make up a prompt that ends in the midst of a block, after whole chunks of every engine."""
    chunk = max(engine.worker.cache.form.chunk_tokens for engine in engines)
    length = (chunk if chunk > 256 else 2 * chunk) + 45
    return random.Random(next(_seeds)).choices(range(1000), k=length)


def hand_over(prefiller, decoder, prompt=None):
    """Return why the decoder had to compute the prompt itself, or None if its KV moved."""
    prompt = prompt or prompt_for(prefiller, decoder)
    params = prefiller.serve(prompt, {"do_remote_decode": True})
    return _decode(decoder, prompt, params, [prefiller])


def _decode(decoder, prompt, params, beside=()):
    decoder.serve(prompt, params, beside=beside)
    if decoder.receipt.fallbacks:
        return decoder.receipt.fallbacks[0]
    assert decoder.computed == 1 and decoder.receipt.bytes > 0
    return None


def is_shared(saver, loader):
    """Tell whether what one engine saves to their common tier is loaded by the other."""
    prompt = prompt_for(saver, loader)
    saver.serve(prompt)
    saver.settle()
    loader.worker.loop.run(_catch_up(loader))
    loader.serve(prompt)
    assert not loader.receipt.fallbacks
    return _has_loaded(loader, prompt, "disk")


async def _catch_up(engine):
    for tier in engine.worker.cache.tiers.values():
        await tier.catch_up()


def _has_loaded(engine, prompt, place):
    loaded = engine.receipt.hits.get(place, 0)
    chunk = engine.worker.cache.form.chunk_tokens
    assert engine.computed == len(prompt) - loaded
    return loaded + engine.scheduler.prefix_replay_tokens >= len(prompt) - len(prompt) % chunk


def is_lent(peer, engine):
    """Tell whether one engine can read a prefix from the other's pool, as a router arranges."""
    prompt = prompt_for(peer, engine)
    peer.serve(prompt)
    peer.settle()
    prefix = prompt[: len(prompt) - len(prompt) % peer.worker.info.block_tokens]
    ticket = peer.worker.info.ticket(f"prefix-{next(_seeds)}")
    peer.worker.loop.spawn(peer.worker.lend(Lend("prefix", ticket, Prompt(prefix, None), None)))
    peer.worker.loop.run(asyncio.sleep(0))
    fetch = {"ticket": msgspec.to_builtins(ticket), "tokens": len(prefix)}
    engine.serve(prompt, {"kvfabric": {"fetch": fetch}}, beside=[peer])
    return _has_loaded(engine, prompt, "peer")


def move_every_way(content):
    """Try a model at equal and at unequal sizes, and return what was refused.

    An engine of one rank stays, for `prefill` and `decode`.
    """
    folder = folder_with(content)
    # Without attention, vLLM caches prefixes only if it is asked to.
    options = {"enable_prefix_caching": True} if content["model_type"] == "mamba2" else {}
    try:
        small = Built(folder, **options)
    except ValueError as refusal:
        return {"refused": str(refusal)}
    large = largest(folder, **options)
    peer = _engines["one"] = start(small, lists=True)
    found = {"ranks": large.ranks, "prefixes": peer.side.adapter._not_shared}
    disk = {} if found["prefixes"] else {"disk_cache": f"{folder}/kv"}
    one, many, twin = start(small, **disk), start(large, **disk), start(large, **disk)
    assert one.worker.scope == many.worker.scope, "the keys depend on the executor"
    assert hand_over(many, twin) is None
    found |= {"up": hand_over(one, many), "down": hand_over(twin, one)}
    if disk:
        assert is_lent(peer, one) and is_shared(many, twin)
        found["is_shared"] = is_shared(one, twin)
        assert is_shared(many, one) == found["is_shared"]
    return found


def prefill(seed):
    prompt = [seed, *prompt_for(_engines["one"])]  # The other chip's process has the same seeds.
    return prompt, _engines["one"].serve(prompt, {"do_remote_decode": True})


def decode(prompt, params):
    return _decode(_engines["one"], prompt, params)
