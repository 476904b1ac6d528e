"""Measures on a real model what a hit saves, what the cache costs, and what the codecs do."""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

from kvfabric.cache.format import codecs as coding
from kvfabric.scheduler import Placement, Request, Worker
from scripts.experiments.timing import ALL_CORES, interleaved, real_cluster, timed
from tests.cache.entries import SECRET
from tests.e2e.processes import Up
from tests.models import SMOLLM, random_prompt
from tests.redis_server import RedisServer


class ByLength:
    """Sends a prompt of 2,057 tokens to the second worker, which fetches its prefix."""

    def place(
        self, request: Request, prefillers: Sequence[Worker], decoders: Sequence[Worker]
    ) -> Placement:
        worker = decoders[1] if request.prompt_tokens == 2057 else decoders[0]
        return Placement(None, worker.id, fetch=True)


def hits() -> None:
    """Time the first token for a prefix of 2,048 tokens that lies in each tier, and in none."""
    prefix = random_prompt(2048, 0)
    answers = {}

    def first_token(place: str | None, run: int) -> float:
        """Leave the prefix in that place alone, and time a request for one token."""
        tier = "pool" if place == "peer" else place
        cluster.cache.pin(tokens=prefix, tier=tier or "host", worker="decode-0")
        cluster.cache.clear(all=True)
        cluster.cache.unpin(all=True)
        if tier in ("pool", "host"):
            cluster.cache.clear(tier="disk", all=True)
        prompt = prefix + random_prompt(9 if place == "peer" else 8, run)
        salt = {} if place else {"cache_salt": f"afresh {run}"}
        seconds, (_, receipt, _) = timed(cluster.complete, prompt, 1, **salt)
        assert receipt["hits"] == ({place: 2048} if place else {}), receipt
        tokens, _, _ = cluster.complete(prompt[:2056], 8, **salt)
        answers.setdefault(run, set()).add(tuple(tokens))
        return seconds

    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        tiers = ["--disk-cache", folder, "--redis", redis.url, "--policy", f"{__name__}:ByLength"]
        env = {"KVFABRIC_SECRET": SECRET, "PYTHONPATH": ".", **ALL_CORES}
        with real_cluster("--prefill=0", "--decode=2", *tiers, env=env) as cluster:
            places = [None, "host", "peer", "disk", "redis"]
            times = interleaved({place: partial(first_token, place) for place in places}, 3)
    for place, seconds in times.items():
        print(
            f"  {place or 'recomputed'}: {seconds * 1e3:.0f} ms, {times[None] / seconds:.0f} times"
        )
    print(f"  the same tokens: {all(len(each) == 1 for each in answers.values())}")


def documents() -> None:
    """Compare throughput with and without tiers, on five documents in a pool for three."""

    def ask(cluster: Up, output: int, document: int) -> Any:
        prompt = random_prompt(2048, document) + random_prompt(16, next(seeds))
        return cluster.complete(prompt, output, ignore_eos=True)

    def seconds_each(cluster: Up, output: int, numbers: list[int]) -> float:
        with ThreadPoolExecutor(3) as clients:
            seconds, _ = timed(list, clients.map(partial(ask, cluster, output), numbers))
        writing, _ = timed(cluster.cache.clear, tokens=[256])  # This waits for the writes.
        return (seconds + writing) / len(numbers)

    def ask_about_new_documents(output: int, _run: int) -> float:
        return seconds_each(off, output, list(itertools.islice(seeds, 3)))

    def ask_about_cached_documents(output: int, count: int, _run: int) -> float:
        return seconds_each(on, output, list(itertools.islice(turns, count)))

    flags = ["--prefill=0", "--kv-memory=290MiB"]
    seeds = itertools.count(100)
    turns = itertools.cycle(range(4, 9))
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
        for output, count in ((4, 15), (64, 3)):
            questions = {
                "off": partial(ask_about_new_documents, output),
                "on": partial(ask_about_cached_documents, output, count),
            }
            times = interleaved(questions, 3)
            print(f"  {output} output tokens: {times}; {times['off'] / times['on']:.1f} times")


LAYERS = 30


@torch.inference_mode()
def codecs() -> None:
    """Pass the KV of 1,024 tokens of Python's manual through each codec, and predict 512 more."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = torch.tensor([tokenizer.encode(topics["execmodel"] + topics["naming"])[:1537]])
    exact = model(ids[:, :1024]).past_key_values.layers
    rows = torch.stack([torch.cat([e.keys, e.values], -1)[0].transpose(0, 1) for e in exact])

    def predict(kv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache = transformers.DynamicCache()
        for index, layer in enumerate(kv.float()):
            cache.update(*layer.transpose(0, 1)[None].chunk(2, -1), index)
        logits = model(ids[:, 1024:-1], cache=cache).logits[0]
        perplexity = torch.nn.functional.cross_entropy(logits, ids[0, 1025:]).exp()
        return perplexity, logits.argmax(-1)

    def code(function: Callable[..., Any], codec: str, inputs: list[Any], *more: Any) -> list[Any]:
        return [function(codec, each, dtype, *more) for each in inputs]

    for dtype in ("float32", "bfloat16"):
        kv = rows.to(getattr(torch, dtype))
        perplexity, greedy = predict(kv)
        chunks = [chunk.data for chunk in kv.view(torch.uint8).reshape(LAYERS * 4, -1).numpy()]
        for codec in ("lossless", "int8"):
            packing, packed = min(timed(code, coding.encode, codec, chunks) for _ in range(3))
            size = len(chunks[0])
            unpacking, back = min(timed(code, coding.decode, codec, packed, size) for _ in range(3))
            joined = torch.from_numpy(np.concatenate([np.frombuffer(b, np.uint8) for b in back]))
            theirs, tokens = predict(joined.view(kv.dtype).view(kv.shape))
            print(
                f"  {dtype} {codec}: {kv.nbytes / sum(map(len, packed)):.2f} times, "
                f"{kv.nbytes / packing / 1e9:.2f} and {kv.nbytes / unpacking / 1e9:.2f} GB/s, "
                f"perplexity {perplexity:.3f} to {theirs:.3f}, "
                f"greedy agreement {(greedy == tokens).float().mean():.1%}"
            )


MEASUREMENTS = hits, documents, codecs
