"""Measures the codecs, and the harm that the lossy codec does."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

from kvfabric.cache.format import codecs as coding
from scripts.experiments.timing import timed
from tests.models import SMOLLM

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


MEASUREMENTS = (codecs,)
