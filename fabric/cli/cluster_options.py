"""The groups of options that `up` shares with `router` and `worker`."""

import os
import shlex
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from kvfabric.base import net
from kvfabric.base.errors import UsageError
from kvfabric.base.secret import cluster_secret
from kvfabric.base.sizes import GIB
from kvfabric.cli import options
from kvfabric.cli.config import Config
from kvfabric.cli.options import option

if TYPE_CHECKING:
    from kvfabric.router.options import RouterOptions
    from kvfabric.worker.options import WorkerOptions


class EngineArguments(NamedTuple):
    """The arguments for every vLLM server, and those for each pool's."""

    shared: list[str]
    by_pool: dict[str, list[str]]


def _budget(flag: str) -> Any:
    return options.size_option(flag, "Its budget, which it remembers. Default: as it was.")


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
    encrypt: Annotated[
        bool, option("encrypt", "Let no KV leave a host unencrypted, even by RDMA or NVLink.")
    ] = False,
    verify: Annotated[bool, option("verify", "Checksum every transfer, end to end.")] = False,
    weights_revision: Annotated[
        str | None,
        option("weights-revision", "Your name for weights that cannot be hashed.", metavar="NAME"),
    ] = None,
    host_cache: Annotated[
        int, options.size_option("host-cache", "Each worker's cache in host memory; 0 for none.", 0)
    ] = GIB,
    disk_cache: Annotated[
        str | None, option("disk-cache", "A folder to cache in.", metavar="DIR")
    ] = None,
    disk_cache_size: Annotated[int | None, _budget("disk-cache-size")] = None,
    redis: Annotated[
        str | None, option("redis", "A Redis or Valkey to cache in.", metavar="URL")
    ] = None,
    redis_size: Annotated[int | None, _budget("redis-size")] = None,
    s3: Annotated[
        str | None, option("s3", "An S3 bucket to cache in.", metavar="s3://BUCKET/PREFIX")
    ] = None,
    s3_size: Annotated[int | None, _budget("s3-size")] = None,
    plugin_cache: Annotated[
        str | None, option("plugin-cache", "A tier from a plug-in.", metavar="NAME:PLACE")
    ] = None,
    plugin_cache_size: Annotated[int | None, _budget("plugin-cache-size")] = None,
    chunk_tokens: Annotated[int, option("chunk-tokens", "Tokens in one cache entry.")] = 256,
    tenant_quota: Annotated[
        float, option("tenant-quota", "The share of a tier that one tenant may fill.")
    ] = 1.0,
    data_ports: Annotated[
        str | None, option("data-ports", "Open only these ports for peers.", metavar="LOW-HIGH")
    ] = None,
    streaming: Annotated[bool, options.switch("streaming", "For benchmarks.", hidden=True)] = True,
) -> "WorkerOptions":
    """Collect a worker's flags, and check its tiers before any model loads."""
    given = dict(locals())  # each parameter is named after the field that it sets
    from kvfabric.cache.options import CacheOptions
    from kvfabric.worker.options import WorkerOptions

    if given.pop("data_ports"):  # Every layer and child process finds it in the environment.
        os.environ[net.DATA_PORTS] = str(data_ports)
    net.data_ports()  # raises for a bad range
    cache = CacheOptions(**{field.name: given.pop(field.name) for field in fields(CacheOptions)})
    cache.check()
    return WorkerOptions(**given, cache=cache)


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
    itl_target: Annotated[
        float | None,
        option("itl-target", "Keep the seconds between tokens within this, or 429.", min=1e-6),
    ] = None,
    rates: Annotated[
        str | None, option("rates", "The workers' speeds, from --calibrate.", metavar="FILE")
    ] = None,
    max_requests: Annotated[
        int, option("max-requests", "Answer 429 while this many are in progress.", min=1)
    ] = 4096,
    api_keys: Annotated[
        str | None, option("api-keys", "A TOML file of tenants' and admins' keys.", metavar="FILE")
    ] = None,
    canonicalize: Annotated[
        bool,
        option("canonicalize", "Sort JSON keys, tools and documents, and even out whitespace."),
    ] = False,
    tokenizer: Annotated[
        str | None, option("tokenizer", "A Hugging Face name or a folder. Default: the model's.")
    ] = None,
    revision: Annotated[
        str | None, option("revision", "A branch, tag or commit on the hub, as vLLM takes it.")
    ] = None,
    chat_template: Annotated[
        str | None, option("chat-template", "In place of the model's: a file, or Jinja text.")
    ] = None,
    trust_remote_code: Annotated[
        bool, option("trust-remote-code", "Run the tokenizer's code from the model's repository.")
    ] = False,
    otlp_traces_endpoint: Annotated[
        str | None,
        option("otlp-traces-endpoint", "Send OpenTelemetry spans there, by HTTP.", metavar="URL"),
    ] = None,
    record_trace: Annotated[
        str | None,
        option("record-trace", "Append each request's times, lengths and hashes.", metavar="FILE"),
    ] = None,
) -> "RouterOptions":
    """Collect a router's flags."""
    given = dict(locals())  # each parameter is named after the field that it sets
    from kvfabric.router.options import RouterOptions

    return RouterOptions(**given)


def engine_options(
    engine_args: Annotated[
        str, option("engine-args", "For every vLLM server, as a shell would read them.")
    ] = "",
    prefill_args: Annotated[
        str, option("prefill-args", "For vLLM in the prefill pool only, such as '-tp 4'.")
    ] = "",
    decode_args: Annotated[str, option("decode-args", "The same for the decode pool.")] = "",
    engine_arguments: Annotated[
        list[str] | None, typer.Argument(help="For vLLM.", metavar="[-- ENGINE ARGS]")
    ] = None,
) -> EngineArguments:
    """Collect what `up` passes on to vLLM."""
    shared = [*_words("engine-args", engine_args), *(engine_arguments or ())]
    by_pool = {
        "prefill": _words("prefill-args", prefill_args),
        "decode": _words("decode-args", decode_args),
    }
    return EngineArguments(shared, by_pool)


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--{flag} cannot be split into arguments: {error}") from None


def access_options(
    config: Config = None,
    secret_file: Annotated[
        Path | None, option("secret-file", "Holds the cluster's secret. Or set KVFABRIC_SECRET.")
    ] = None,
    insecure: Annotated[
        bool, option("insecure", "Listen beyond loopback without a secret.")
    ] = False,
) -> None:
    """Put the security flags in the environment, where every layer and child process finds them."""
    if secret_file:
        os.environ["KVFABRIC_SECRET_FILE"] = str(secret_file.absolute())
    if insecure:
        os.environ["KVFABRIC_INSECURE"] = "1"
    cluster_secret()
