"""Assumes a worker's rates, from its GPU's data sheet and its model's shape."""

from statistics import fmean
from typing import NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.router.rates import HOW_TO_GET_RATES, Rates
from kvfabric.scheduler.speeds import STEP_TOKENS, Speeds, Step
from kvfabric.sizing.models.geometry import Geometry
from kvfabric.sizing.traces.reading import Trace

COMPUTE_SHARE = 0.5
BANDWIDTH_SHARE = 0.7
"""An engine reaches these shares of its GPU's peaks."""
MEMORY_SHARE = 0.85
"""Weights and KV may take this share of a GPU's memory. The rest is for activations."""
SCALING = 0.85
"""N GPUs of one worker are as fast as N to this power, since they wait for each other."""
STEP_OVERHEAD_S = 0.001
LINK_BYTES_PER_S = 12.5e9
"""Each GPU has a link of this speed."""
_BATCHES = [1 << power for power in range(9)]
_ONE_HOST = 1, 2, 4, 8
_SEVERAL_HOSTS = 16, 32
_SAMPLED_LENGTHS = 500


class Gpu(NamedTuple):
    """A GPU's peaks. The FLOPS are dense, and in 16 bits."""

    teraflops: float
    gigabytes: float
    terabytes_per_s: float


GPUS = {
    "A100-40GB": Gpu(312, 40, 1.555),
    "A100": Gpu(312, 80, 2.039),
    "H100": Gpu(989, 80, 3.35),
    "H200": Gpu(989, 141, 4.8),
    "H20": Gpu(148, 96, 4.0),
    "B200": Gpu(2250, 180, 7.7),
    "L4": Gpu(121, 24, 0.3),
    "L40S": Gpu(362, 48, 0.864),
    "MI300X": Gpu(1307, 192, 5.3),
}


def gpu_named(name: str) -> Gpu:
    """Find a GPU by its name, in any case."""
    if name.upper() not in GPUS:
        known = ", ".join(GPUS)
        raise UsageError(f"--gpu {name!r} is not one of {known}. Give --rates: {HOW_TO_GET_RATES}")
    return GPUS[name.upper()]


def kinds_of_worker(geometry: Geometry, name: str, tp: int | None, trace: Trace) -> list[Rates]:
    """List the workers of a GPU that hold the trace's longest request, smallest first."""
    gpu = gpu_named(name)
    lengths = sorted(max(each.input_length + each.output_length, 1) for each in trace.entries)
    sample = lengths[:: -max(len(lengths) // _SAMPLED_LENGTHS, 1)]
    for sizes in [[tp]] if tp else (_ONE_HOST, _SEVERAL_HOSTS):
        found = [rates for gpus in sizes if (rates := assumed_rates(geometry, gpu, gpus, sample))]
        if found:
            return found
    raise UsageError(
        f"the weights and the longest request, of {lengths[-1]:,} tokens, "
        f"do not fit in {sizes[-1]} x {name}"
    )


def assumed_rates(geometry: Geometry, gpu: Gpu, tp: int, lengths: list[int]) -> Rates | None:
    """Return the rates of a worker of `tp` GPUs, or None if the longest sequence would not fit.

    `lengths` are typical sequences. Windows and recurrent state are averaged over their tokens.
    """
    weights = geometry.weights
    if weights is None:
        cause = geometry.why_no_weights or "the size of the weights is unknown."
        raise UsageError(f"{cause} Give --rates. {HOW_TO_GET_RATES}")
    room = gpu.gigabytes * (1 << 30) * MEMORY_SHARE - weights.bytes / tp
    if room < geometry.bytes_per_gpu(max(lengths), tp):
        return None
    tokens = sum(lengths)
    token_bytes_per_gpu = sum(geometry.bytes_per_gpu(each, tp) for each in lengths) / tokens
    one_gpus_bandwidth = gpu.terabytes_per_s * 1e12 * BANDWIDTH_SHARE
    bandwidth = one_gpus_bandwidth * tp**SCALING
    flops = gpu.teraflops * 1e12 * COMPUTE_SHARE * tp**SCALING
    token_s = 2 * weights.active_parameters / flops

    def reading_s(tokens: int) -> float:
        """Return the time to read the weights, with each expert that any token has chosen."""
        unread = (1 - min(weights.active_parameters / weights.parameters, 1)) ** tokens
        return float(weights.bytes * (1 - unread) / bandwidth)

    def step_s(batch: int) -> float:
        return STEP_OVERHEAD_S + max(reading_s(batch), float(batch * token_s))

    # Two lengths tell apart what is linear in attention, as windows are, from what is quadratic.
    length = max(round(fmean(lengths)), 1)
    once = geometry.attention_flops(length)
    pair_flops = max(geometry.attention_flops(2 * length) - 2 * once, 0) / length**2
    token_flops = max(once / length - pair_flops * length / 2, 0)
    speeds = Speeds(
        prefill_fixed_s=STEP_OVERHEAD_S + reading_s(length),
        prefill_token_s=max(token_s, reading_s(STEP_TOKENS) / STEP_TOKENS) + token_flops / flops,
        prefill_pair_s=pair_flops / flops,
        decode_steps=tuple(Step(batch, step_s(batch)) for batch in _BATCHES),
        decode_context_s=token_bytes_per_gpu / one_gpus_bandwidth,
    )
    return Rates(
        speeds=speeds,
        gpus=tp,
        token_bytes=max(sum(map(geometry.bytes_for, lengths)) // tokens, 1),
        pool_tokens=max(int(room / token_bytes_per_gpu), *lengths),
        link_bytes_per_s=LINK_BYTES_PER_S * tp,
        assumed=("speeds", "pool_tokens", "max_batch", "link_bytes_per_s"),
    )
