"""`kvfabric demo`, which starts a small cluster and asks it a few questions."""

import os
import time
from typing import Any

from kvfabric.base.errors import KVFabricError
from kvfabric.base.lifecycle import start_logging
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.output import err, out, printable
from kvfabric.cli.serving import started

_NOTE = (
    "The lighthouse on Gull Island was built in 1871 from grey granite. It is 42 metres tall, and "
    "its lamp can be seen from 30 kilometres away. Keepers lived there until 1962, when the light "
    "was automated. The lamp flashes white twice every ten seconds, and a horn sounds in fog. "
    "Today the old cottage is a museum, and a ferry brings visitors from May to September. "
    "Puffins nest on the northern cliffs, and seals rest on the rocks below them.\n\n"
)
_PROMPTS = [
    ("What is the capital of France?", "What is the capital of France?"),
    ("(a note on a lighthouse) How tall is it?", _NOTE + "How tall is the lighthouse?"),
    ("(the same note) When was it built?", _NOTE + "When was the lighthouse built?"),
]


def demo(
    model: options.Model = options.SMALL_MODEL,
    transport: options.Transport = "ucx",
) -> None:
    """Start a small cluster, ask it a few questions, and show how the KV moved."""
    from kvfabric.launch.commands import Workers
    from kvfabric.launch.launcher import Deployment
    from kvfabric.launch.local import LocalLauncher
    from kvfabric.router.options import RouterOptions
    from kvfabric.worker.options import WorkerOptions

    start_logging("demo")
    err.print(f"Starting a router, a prefill worker and a decode worker for {model}.")
    workers = Workers(WorkerOptions(model, transport=transport))
    os.environ.setdefault("KVFABRIC_LOG_LEVEL", "WARNING")
    cluster = LocalLauncher(Deployment(workers, RouterOptions()), err.print)
    with started(cluster):
        for title, prompt in _PROMPTS:
            out.print(f"\n> {title}", style="bold")
            _ask(cluster.url, prompt)
        out.print(f"\nTo serve it yourself: kvfabric up --model {model}", soft_wrap=True)


def _ask(url: str, prompt: str) -> None:
    from kvfabric.router.admin.client import RouterClient

    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 32}
    asked, ttft = time.perf_counter(), 0.0
    chunk: dict[str, Any] = {}
    for chunk in RouterClient(url).stream("/v1/chat/completions", body):
        ttft = ttft or time.perf_counter() - asked
        out.print(printable(chunk["choices"][0]["delta"]["content"]), end="", soft_wrap=True)
    receipt, usage = chunk["kvfabric"], chunk["usage"]
    if not receipt["transferred_tokens"]:
        raise KVFabricError(f"no KV was handed over: {'; '.join(receipt['fallbacks'])}")
    out.print(
        f"\n  TTFT {ttft * 1e3:.0f} ms | {receipt['bytes']} bytes ({format_size(receipt['bytes'])})"
        f" over {receipt['transport']}, lane {receipt['lane']}"
        f" | {receipt['bytes'] / receipt['transfer_ms'] / 1e6:.2f} GB/s"
        f"\n  {usage['prompt_tokens']} prompt tokens: "
        f"{usage['prompt_tokens_details']['cached_tokens']} cached, "
        f"{receipt['transferred_tokens']} moved from {receipt['prefill']} to {receipt['decode']}",
        style="dim",
        soft_wrap=True,
    )
