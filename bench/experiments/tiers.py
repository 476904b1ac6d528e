"""These experiments measure the tiers and the codecs, and the harm that the lossy codec does."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bench.experiments.timing import interleaved, timed
from kvfabric.cache import codecs as coding
from kvfabric.cache.cache import Cache, Form
from kvfabric.cache.options import CacheOptions
from kvfabric.kv.keys import Scope
from tests.cache.entries import SECRET
from tests.models import SMOLLM
from tests.redis_server import RedisServer

# These sizes are those of 4,096 tokens of SmolLM2-135M in float32.
CHUNKS = 16
LAYERS = 30
LAYER_BYTES = 256 * 1536
TOKENS = range(256 * CHUNKS)
SCOPE = Scope(model="m", revision="r", dtype="float32")


def load_speeds(
    options: CacheOptions, raw: Callable[[Any], None], before: Callable[[], None] = lambda: None
) -> str:
    """Compare an engine's load from one tier with the medium and with the cipher, in GB/s.

    `raw` reads whole entries from the medium. `before` runs, untimed, before each sample.
    """
    (store,) = options.stores()
    cipher = AESGCM(bytes(32))
    layers = [os.urandom(LAYER_BYTES) for _ in range(LAYERS)]
    sealed = [cipher.encrypt(bytes(12), layer, None) for layer in layers]

    async def open_cache() -> Cache:
        return Cache(options, [store], Form("layout", "float32", 256, 0), lambda *_: None)

    def load() -> None:
        loading = loop.run(cache.find(SCOPE, TOKENS, 0, []))
        assert sum(len(loading.take(layer)) for layer in range(LAYERS)) == CHUNKS * LAYERS

    def decrypt() -> None:
        for layer in sealed * CHUNKS:
            cipher.decrypt(bytes(12), layer, None)

    def speed(work: Callable[[], None], _run: int) -> float:
        before()
        seconds, _ = timed(work)
        return round(CHUNKS * LAYERS * LAYER_BYTES / seconds / 1e9, 2)

    with asyncio.Runner() as loop:
        cache = loop.run(open_cache())
        chain = cache.chain(SCOPE, TOKENS)
        for index in range(CHUNKS):
            store.write(chain.label(index), "layout", "float32", layers)
        works = {"medium": lambda: raw(store._tier), "cipher": decrypt, "load": load}
        speeds = interleaved({name: partial(speed, work) for name, work in works.items()}, 15)
    return f"{speeds}; {speeds['load'] / min(speeds['medium'], speeds['cipher']):.0%}"


def loads() -> None:
    """Print the speed of loading from a warm disk, a cold disk and Redis."""

    def read_files(_: Any) -> None:
        for path in Path(folder).rglob("kv-*"):
            with path.open("rb", 0) as file:
                while file.readinto(buffer):
                    pass

    def drop_pages() -> None:
        for path in Path(folder).rglob("kv-*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def get_values(tier: Any) -> None:
        for name in tier.names():
            tier._client.get(tier._prefix + name)

    os.environ["KVFABRIC_SECRET"] = SECRET
    buffer = bytearray(1 << 20)
    with tempfile.TemporaryDirectory() as folder, RedisServer() as redis:
        disk = CacheOptions(host_cache=0, disk_cache=folder)
        print("  disk, from the page cache:", load_speeds(disk, read_files))
        print("  disk, cold:", load_speeds(disk, read_files, drop_pages))
        print("  redis:", load_speeds(CacheOptions(host_cache=0, redis=redis.url), get_values))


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
        pieces = [piece.data for piece in kv.view(torch.uint8).reshape(LAYERS * 4, -1).numpy()]
        for codec in ("lossless", "int8"):
            packing, packed = min(timed(code, coding.encode, codec, pieces) for _ in range(3))
            size = len(pieces[0])
            unpacking, back = min(timed(code, coding.decode, codec, packed, size) for _ in range(3))
            joined = torch.from_numpy(np.concatenate([np.frombuffer(b, np.uint8) for b in back]))
            theirs, tokens = predict(joined.view(kv.dtype).view(kv.shape))
            print(
                f"  {dtype} {codec}: {kv.nbytes / sum(map(len, packed)):.2f} times, "
                f"{kv.nbytes / packing / 1e9:.2f} and {kv.nbytes / unpacking / 1e9:.2f} GB/s, "
                f"perplexity {perplexity:.3f} to {theirs:.3f}, "
                f"greedy agreement {(greedy == tokens).float().mean():.1%}"
            )


MEASUREMENTS = loads, codecs
