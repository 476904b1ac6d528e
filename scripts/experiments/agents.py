"""Measures what agents' long sessions cost a vLLM worker, as CPU time.

It runs vLLM's own scheduler with our connector, a host tier, blocks of 16 tokens and steps of
8,192. There is no model. It needs vLLM's environment, so run it as `scripts/measure agents`.
"""

import asyncio
import contextlib
import functools
import gc
import logging
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from vllm import envs
from vllm.v1.request import RequestStatus

from kvfabric.base.event_loop import EventLoop
from kvfabric.base.net import listen_for_peers
from kvfabric.control.channel import RouterSocket
from kvfabric.control.routing import Cancel, Expect
from kvfabric.worker.routers import MAX_JOBS, Routers
from scripts.experiments.kv_events import events
from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.full_size import (
    FullSizeEngine,
    complete,
    to_decode,
    to_prefill,
    tokens_of,
)
from tests.models import save_tiny_model

SESSION_TOKENS = 150_000
TURN_TOKENS = 2000
TURNS = 9
HOOKS = (
    "on_new_request",
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
    "update_connector_output",
    "request_finished_all_groups",
)


class MeteredEngine(FullSizeEngine):
    """Counts the CPU time of our code on vLLM's thread, and of the worker's loop."""

    def __init__(self, model: str, role: str, pool_tokens: int) -> None:
        super().__init__(model, role, pool_tokens=pool_tokens, host_cache="512MiB")
        self._in_hooks = 0.0
        for name in HOOKS:
            self._meter(self.scheduler.connector, name)
        self._meter(self.pool, "take_events")
        self._meter(self.side, "before_step")

        async def thread() -> int:
            return threading.get_ident()

        self._loop_clock = time.pthread_getcpuclockid(self.worker.loop.run(thread()))
        gc.collect()
        gc.freeze()  # vLLM's engine core does both of these too.
        envs.enable_envs_cache()

    def _meter(self, owner: Any, name: str) -> None:
        hook = getattr(owner, name)

        def metered(*arguments: Any) -> Any:
            started = time.thread_time()
            try:
                return hook(*arguments)
            finally:
                self._in_hooks += time.thread_time() - started

        setattr(owner, name, metered)

    def spent(self) -> tuple[float, float]:
        """Return the seconds so far on vLLM's thread, and on the loop."""
        return self._in_hooks, time.clock_gettime(self._loop_clock)

    def until_idle(self) -> None:
        """Wait until the loop has nothing to do. Asking it would cost it time."""
        before = None
        while before != self.spent():
            before = self.spent()
            time.sleep(0.02)

    def abort_all(self) -> None:
        """End every request, as if its client had left."""
        self.scheduler.finish_requests(
            list(self.scheduler.requests), RequestStatus.FINISHED_ABORTED
        )
        self.step()


@contextlib.contextmanager
def engines(model: str, pool_tokens: int, *roles: str) -> Iterator[list[MeteredEngine]]:
    """Start an engine in each role."""
    with contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        made = (MeteredEngine(model, f"kv_{role}", pool_tokens) for role in roles)
        yield [stack.enter_context(contextlib.closing(each)) for each in made]


def cost_of_request(pair: list[MeteredEngine], prompt: list[int]) -> list[tuple[float, float]]:
    """Run a prompt on one engine or through two, and return what each has `spent` on it."""
    job = f"job-{time.monotonic_ns()}"
    before = [each.spent() for each in pair]
    if len(pair) == 1:
        requests = [pair[0].add(prompt, 2)]
    else:
        requests = [
            pair[0].add(prompt, params=to_prefill(job)),
            pair[1].add(prompt, 2, to_decode(pair[0], job)),
        ]
    complete(pair, *requests)
    for engine in pair:
        engine.until_idle()
    after = [each.spent() for each in pair]
    return [(new[0] - old[0], new[1] - old[1]) for old, new in zip(before, after, strict=True)]


def waiting(model: str) -> None:
    """Print a decoder's whole step, with and without turns that wait for their prefiller."""
    with engines(model, 400_000, "producer", "consumer") as (prefiller, decoder):
        history = tokens_of(SESSION_TOKENS)
        complete([decoder], decoder.add(history))
        for count, cached in (128, SESSION_TOKENS), (1280, SESSION_TOKENS // 10):
            for seed in range(256):
                decoder.add(tokens_of(64, seed + 1), max_tokens=100_000)

            def step() -> float:
                ends, steps = time.monotonic() + 10, [decoder.step() for _ in range(3)]
                while len(steps) < 100 and time.monotonic() < ends:
                    steps.append(decoder.step())
                return median(steps[1:]) * 1e3

            alone = step()
            turns = []
            for number in range(count):
                job = f"{count}-{number}"
                prefiller.worker.agent.offer(name=job)  # So the prefiller has it in its queue.
                prompt = history[:cached] + tokens_of(TURN_TOKENS, number)
                turns.append(decoder.add(prompt, params=to_decode(prefiller, job)))
            with_turns = step()
            assert not any(turn.num_computed_tokens for turn in turns)
            decoder.abort_all()
            print(
                f"A step of 256 running takes {alone:.2f} ms, and {with_turns:.2f} ms while "
                f"{count:,} turns of {cached:,} tokens wait: {with_turns / alone - 1:+.0%}"
            )


class Collections:
    """Times Python's garbage collections, which stop every thread, whichever one runs them."""

    def __init__(self) -> None:
        self.longest = 0.0
        self._by_thread = defaultdict[int, float](float)
        self._started = 0.0

    def __enter__(self) -> "Collections":
        gc.callbacks.append(self._on_phase)
        return self

    def __exit__(self, *_: object) -> None:
        gc.callbacks.remove(self._on_phase)

    def _on_phase(self, phase: str, _: object) -> None:
        if phase == "start":
            self._started = time.thread_time()
            return
        spent = time.thread_time() - self._started
        self.longest = max(self.longest, spent)
        self._by_thread[threading.get_ident()] += spent

    def other_time(self) -> float:
        """Return this thread's CPU time, less its collections."""
        return time.thread_time() - self._by_thread[threading.get_ident()]


@contextlib.contextmanager
def longest_block(loop: EventLoop, clock: Callable[[], float]) -> Iterator[list[float]]:
    """Yield a list whose one item is the longest that the loop's work has kept a timer waiting."""
    longest = [0.0]

    async def beat() -> None:
        while True:
            started = clock()
            await asyncio.sleep(0.002)
            longest[0] = max(longest[0], clock() - started)

    beating = loop.submit(beat())
    yield longest
    loop.run(asyncio.sleep(0.01))
    beating.cancel()


@contextlib.contextmanager
def router_of(engine: MeteredEngine) -> Iterator[Callable[[list[Any]], None]]:
    """Have the worker report to a stand-in for a router. Yield a function that sends it a burst."""
    loop = EventLoop()

    async def listen() -> tuple[RouterSocket, Any]:
        socket, joined = RouterSocket(listen_for_peers("127.0.0.1")), asyncio.Queue[Any]()
        socket.serve(lambda sender, _: joined.put_nowait(sender))

        async def attend() -> None:
            await Routers(socket.address, engine.worker).run()

        engine.worker.loop.spawn(attend())
        return socket, await joined.get()

    def send(messages: list[Any]) -> None:
        for message in messages:
            socket.send_soon(worker, message)

    socket, worker = loop.run(listen())
    yield functools.partial(loop.post, send)
    loop.post(socket.close)
    loop.stop()


def burst(model: str, counts: tuple[int, ...] = (2000, 16_000)) -> None:
    """Print how long each worker's loop is blocked while a burst arrives, waits, and is aborted."""
    for count in counts:
        with (
            engines(model, 100_000, "producer", "consumer") as (prefiller, decoder),
            router_of(prefiller) as tell_prefiller,
            router_of(decoder) as tell_decoder,
            Collections() as collections,
            longest_block(prefiller.worker.loop, collections.other_time) as at_prefiller,
            longest_block(decoder.worker.loop, collections.other_time) as at_decoder,
        ):
            jobs = [f"job-{number}" for number in range(count)]
            tell_prefiller([Expect(job, 600, True) for job in jobs[:MAX_JOBS]])
            tell_decoder([Expect(job, 0, False) for job in jobs[:MAX_JOBS]])
            for number, job in enumerate(jobs):
                prefiller.add(tokens_of(600, number), params=to_prefill(job))
            for number, job in enumerate(jobs):
                decoder.add(tokens_of(600, number), params=to_decode(prefiller, job))
            prefiller.step()  # This begins a search for each request.
            for _ in range(60):  # Every lease is renewed in this time.
                decoder.step()
                time.sleep(0.1)
            for tell in tell_prefiller, tell_decoder:
                tell([Cancel(job) for job in jobs[:MAX_JOBS]])
            for engine in decoder, prefiller:
                engine.abort_all()
            time.sleep(1)
        print(
            f"With {count:,} waiting, the loop is blocked for at most "
            f"{at_prefiller[0] * 1e3:.0f} ms in a prefiller, {at_decoder[0] * 1e3:.0f} in a decoder"
            f"\n  Apart from that, collecting both engines' garbage stops all threads for at most "
            f"{collections.longest * 1e3:.0f} ms"
        )


def turns(model: str) -> None:
    """Print what one more turn of a session costs each kind of worker."""
    for length in SESSION_TOKENS, 10 * SESSION_TOKENS:
        for roles in ("producer", "consumer"), ("both",):
            with engines(model, length + 50_000, *roles) as pair:
                prompt = tokens_of(length)
                cost_of_request(pair, prompt)
                costs = []
                for turn in range(TURNS if length == SESSION_TOKENS else 3):
                    prompt += tokens_of(TURN_TOKENS, turn + 1)
                    costs.append(cost_of_request(pair, prompt))
            for role, of_role in zip(roles, zip(*costs, strict=True), strict=True):
                hooks, loop = (median(each) * 1e3 for each in zip(*of_role, strict=True))
                print(
                    f"A turn that adds {TURN_TOKENS:,} tokens to {length:,} costs kv_{role} "
                    f"{hooks + loop:.1f} ms: {hooks:.1f} on vLLM's thread, {loop:.1f} on our loop"
                )


def prefills(model: str) -> None:
    """Print what each token of a new prompt costs a prefiller."""
    per_token = []
    for length, runs in (100_000, 3), (1_000_000, 1):
        with engines(model, 1_050_000, "producer", "consumer") as pair:
            prompts = (tokens_of(length, run) for run in range(runs))
            costs = [cost_of_request(pair, prompt)[0] for prompt in prompts]
        hooks, loop = (median(each) / length * 1e6 for each in zip(*costs, strict=True))
        per_token.append(hooks + loop)
        print(
            f"A token of a prefill of {length:,} costs {hooks + loop:.2f} µs: {hooks:.2f} on "
            f"vLLM's thread, {loop:.2f} on our loop. Ratio: {per_token[-1] / per_token[0]:.2f}"
        )


def main(names: list[str]) -> None:
    """Run the named parts, or all."""
    parts: dict[str, Callable[[str], None]] = {
        each.__name__: each for each in (waiting, burst, turns, prefills, events)
    }
    if not parts.keys() >= set(names):
        sys.exit(f"Name none, or some of: {', '.join(parts)}")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder), **SHAPE | {"max_position_embeddings": 1 << 21})
        for name in names or parts:
            parts[name](model)
            sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:])
