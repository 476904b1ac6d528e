"""The groups of options that `up` shares with `router` and `worker`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from kvfabric.base.secret import cluster_secret
from kvfabric.cli import options
from kvfabric.cli.options import option

if TYPE_CHECKING:
    from kvfabric.router.options import RouterOptions
    from kvfabric.worker.options import WorkerOptions


def worker_options(
    model: options.Model,
    transport: options.Transport = "auto",
    require_lane: Annotated[
        str | None, option("require-lane", "Refuse to start without this lane; use no slower one.")
    ] = None,
    dtype: Annotated[
        str,
        option("dtype", "float32, float16, bfloat16, or auto: the model's on a GPU, else float32."),
    ] = "auto",
    device: Annotated[str, option("device", "auto, cpu, cuda or cuda:N.")] = "auto",
    kv_memory: Annotated[
        int | None, options.size_option("kv-memory", "Each worker's KV pool.")
    ] = None,
    max_model_len: Annotated[
        int | None, option("max-model-len", "The longest prompt plus answer, in tokens.", min=2)
    ] = None,
    streaming: Annotated[bool, options.switch("streaming", "For benchmarks.", hidden=True)] = True,
) -> "WorkerOptions":
    given = locals()
    from kvfabric.worker.options import WorkerOptions

    return WorkerOptions(**given)


def router_options(
    engine: Annotated[str, option("engine", "builtin or vllm.")] = "builtin",
    policy: Annotated[
        str, option("policy", "cost, least-loaded, round-robin, or your own module:Class.")
    ] = "cost",
    disaggregate: Annotated[
        str, option("disaggregate", "always, or auto: a decoder computes a short prompt itself.")
    ] = "always",
    ttft_target: Annotated[
        float | None,
        option("ttft-target", "Answer 429 if the first token would take more seconds.", min=1e-6),
    ] = None,
) -> "RouterOptions":
    given = locals()
    from kvfabric.router.options import RouterOptions

    return RouterOptions(**given)


def access_options(
    secret_file: Annotated[
        Path | None, option("secret-file", "Holds the cluster's secret. Or set KVFABRIC_SECRET.")
    ] = None,
    insecure: Annotated[
        bool, option("insecure", "Listen beyond loopback without a secret.")
    ] = False,
) -> None:
    """Into the environment, where every layer and every child process finds them."""
    if secret_file:
        os.environ["KVFABRIC_SECRET_FILE"] = str(secret_file.absolute())
    if insecure:
        os.environ["KVFABRIC_INSECURE"] = "1"
    cluster_secret()
