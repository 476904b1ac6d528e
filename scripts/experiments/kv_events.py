"""Measures what publishing the tiers as KV events adds to a step. `agents.py` runs it.

Two engines publish vLLM's own events, and take turns at the same prompts. One adds its host tier's.
"""

import contextlib
import gc
import tempfile
import time
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import msgspec
import psutil
import zmq

from kvfabric.engines.vllm import scheduler_side
from tests.cache.engines import Service
from tests.engines.vllm.full_size import FullSizeEngine, tokens_of

MODEL_STEP_S = 0.1
"""Stands for the model, which needs longer for 8,192 tokens of so long a prompt."""
HOST_CACHE = "1GiB"


class _Stored(msgspec.Struct):
    block_hashes: list[msgspec.Raw] = []
    medium: str | None = None
    type: str = ""


class _Cost(NamedTuple):
    """The mean seconds of CPU in a step."""

    scheduler: float
    our_call: float
    """The part of `scheduler` that our wrap of vLLM's `take_events` takes."""
    other_threads: float


class _Engine(FullSizeEngine):
    def __init__(self, model: str, tokens: int, folder: str, *, publishes: bool, **tier: str):
        self.endpoint = f"ipc://{folder}/{publishes}"
        with mock.patch.object(scheduler_side, "is_on", return_value=publishes):
            settings = {"router": None, "events": self.endpoint, **tier}
            super().__init__(model, "kv_both", pool_tokens=tokens + 50_000, **settings)
        self._in_our_call = 0.0
        if publishes:
            manager = self.scheduler.kv_cache_manager
            self._meter(manager, "take_events", 1)
            self._meter(manager.take_events.__wrapped__.__self__, "_take_from_pool", -1)

    def _meter(self, owner: Any, name: str, sign: int) -> None:
        call = getattr(owner, name)

        def metered() -> Any:
            started = time.perf_counter()
            result = call()
            self._in_our_call += sign * (time.perf_counter() - started)
            return result

        metered.__wrapped__ = call
        setattr(owner, name, metered)

    def prefill(self, prompt: list[int]) -> _Cost:
        """Run a prompt, and wait for all that follows from it."""
        request, steps, self._in_our_call = self.add(prompt), [], 0.0
        before = time.process_time() - time.thread_time()
        while not request.is_finished() or self.scheduler.has_requests():
            is_prefill = not request.is_finished()
            steps += [self.step()][:is_prefill]
            time.sleep(MODEL_STEP_S)
        time.sleep(3 * MODEL_STEP_S)
        others = time.process_time() - time.thread_time() - before
        return _Cost(*(each / len(steps) for each in (sum(steps), self._in_our_call, others)))

    def announce_anew(self, subscriber: "zmq.Socket[bytes]") -> tuple[int, float]:
        """Reset the pool, and return the tokens that are then announced, and the seconds."""
        while subscriber.poll(1000):
            subscriber.recv_multipart()
        started = last = time.perf_counter()
        assert self.scheduler.reset_prefix_cache()
        blocks = 0
        while subscriber.poll(2000):
            frame, last = subscriber.recv_multipart()[2], time.perf_counter()
            _, events, _ = msgspec.msgpack.decode(frame, type=tuple[float, list[_Stored], int])
            blocks += sum(len(each.block_hashes) for each in events if each.medium == "CPU")
        return 16 * blocks, last - started


@contextlib.contextmanager
def _pair(model: str, tokens: int, *, has_service: bool) -> Iterator[list[_Engine]]:
    with contextlib.ExitStack() as stack:
        folder, engines = stack.enter_context(tempfile.TemporaryDirectory()), []
        for publishes in False, True:
            tier = {"host_cache": HOST_CACHE, "cache_service": "off"}
            if has_service:
                service = stack.enter_context(Service(f"--host-cache={HOST_CACHE}"))
                service.command.is_quiet, tier = True, {"cache_service": service.name}
            engines.append(_Engine(model, tokens, folder, publishes=publishes, **tier))
            stack.callback(engines[-1].close)
        gc.collect()
        gc.freeze()  # As vLLM's engine core does.
        stack.callback(gc.unfreeze)
        yield engines


def events(model: str) -> None:
    """Print the medians of each engine's prompts, and how soon a full tier is announced."""
    for tokens, rounds, has_service in (
        (150_000, 9, True),
        (150_000, 9, False),
        (1_500_000, 3, True),
    ):
        with (
            _pair(model, tokens, has_service=has_service) as (theirs, ours),
            zmq.Context.instance().socket(zmq.SUB) as subscriber,
        ):
            subscriber.subscribe(b"")
            subscriber.connect(ours.endpoint)
            for engine in theirs, ours:
                engine.prefill(tokens_of(10_000))
            while not ours.announce_anew(subscriber)[0]:  # The hashing process is starting.
                pass
            subscriber.unsubscribe(b"")
            costs = [
                [engine.prefill(tokens_of(tokens, seed + 1)) for engine in (theirs, ours)]
                for seed in range(rounds)
            ]
            alone, both = (
                _Cost(*map(median, zip(*each, strict=True))) for each in zip(*costs, strict=True)
            )
            subscriber.subscribe(b"")
            announced, seconds = ours.announce_anew(subscriber)
            children = psutil.Process().children()
            (hashing,) = (each for each in children if "events.process" in "".join(each.cmdline()))
            print(
                f"{tokens:,} tokens, {'a host cache' if has_service else 'its own tier'}: "
                f"the scheduler's step takes {alone.scheduler * 1e3:.2f} ms with vLLM's events and "
                f"{both.scheduler * 1e3:.2f} ms with ours too, of which our call is "
                f"{both.our_call * 1e6:.1f} us ({both.our_call / both.scheduler:.2%}). "
                f"The engine's other threads take {alone.other_threads * 1e3:.2f} ms and "
                f"{both.other_threads * 1e3:.2f} ms. After a reset, {announced:,} tokens are "
                f"announced in {seconds:.2f} s. The hashing process has "
                f"{hashing.memory_info().rss / 1e6:.0f} MB."
            )
