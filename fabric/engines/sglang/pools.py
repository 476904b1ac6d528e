"""Reading from SGLang's host pools where their pages lie."""

import ctypes
import os
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.sizes import KIB, MIB
from kvfabric.engines.sglang.paged.planes import Plane
from kvfabric.engines.sglang.paged.runs import PagedForm

ENTRY_BYTES = 8 * MIB
"""SGLang waits for each batch of 128 pages. With entries of this size, several cores share one."""
PLANE_BYTES = 256 * KIB
"""An entry may be larger, so that it has this much of each plane. Less is slow to encrypt."""
BATCH_PAGES = 128


def form_of(config: Any, name: str, pool: Any, chunk_tokens: int) -> PagedForm:
    """Describe one of SGLang's host pools. Raises UsageError if its pages cannot be reached."""
    planes = _planes_of(name, pool)
    page_bytes = sum(plane.shape[1] for plane in planes)
    fitting = max(ENTRY_BYTES, PLANE_BYTES * len(planes)) // max(page_bytes, 1)
    most = max(min(fitting, chunk_tokens // pool.page_size, BATCH_PAGES), 1)
    entry_pages = 1 << most.bit_length() - 1  # A power of two leaves no short run in a batch.
    layout = _layout_of(config, name, pool, page_bytes)
    dtype = str(getattr(pool, "dtype", torch.uint8)).removeprefix("torch.")
    return PagedForm(layout, dtype, planes, pool.page_size, entry_pages)


def _layout_of(config: Any, name: str, pool: Any, page_bytes: int) -> str:
    """Name the pages' format. The text is hashed into each stored key, so it must not change."""
    shape = f"{pool.layout}, {pool.page_size} tokens, {page_bytes} bytes"
    is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
    is_split = name == PoolName.MAMBA or (is_draft and isinstance(pool, MHATokenToKVPoolHost))
    is_replicated = config.is_rank_replicated and not is_split
    ranks = "every rank" if is_replicated else f"rank {config.tp_rank}/{config.tp_size}"
    other_splits = [
        (config.pp_rank, config.pp_size),
        (config.attn_cp_rank, config.attn_cp_size),
        (config.dcp_rank, config.dcp_size),
    ]
    parts = [shape, ranks, str(other_splits), pool.storage_format_tag]
    if config.pp_size > 1:  # Some pools count their layers from 0 in every stage.
        partition = os.environ.get("SGLANG_PP_LAYER_PARTITION") or "even"
        parts.append(f"from layer {getattr(pool, 'start_layer', 0)} of stages {partition}")
    if name != PoolName.KV:
        parts.append(f"pool {name}")
    return "sglang: " + ", ".join(filter(None, parts))


def _planes_of(name: str, pool: Any) -> list[Plane]:
    """Ask SGLang for the addresses of three pages. Those of the others follow from them."""
    size, count = pool.page_size, pool.size // pool.page_size
    samples = torch.tensor([0, min(1, count - 1), count - 1])
    tokens = (samples[:, None] * size + torch.arange(size)).ravel()
    refusal = f"KVFabricStorage cannot reach the pages of SGLang's {name} pool ({pool.layout})"
    if hasattr(pool, "owned_storage_pages"):
        raise UsageError(f"{refusal}. Start without --enable-kv-cache-sharding")
    try:
        meta = pool.get_page_buffer_meta(tokens)
    except (NotImplementedError, ValueError, AttributeError) as error:
        advice = "Try --hicache-mem-layout page_first"
        raise UsageError(f"{refusal}: {describe(error)}. {advice}") from None
    if meta is None:  # The pool only counts tokens, whose KV lies in other pools.
        return []
    (first, second, last), (widths, *other_widths) = (np.reshape(each, (3, -1)) for each in meta)
    strides = second - first
    is_regular = (first + strides * (count - 1) == last).all() and (widths == other_widths).all()
    if not is_regular:
        raise UsageError(f"{refusal}, because they do not lie at even steps")
    places = np.column_stack([first, strides, widths]).tolist()
    if pool.layout == "layer_first" and type(pool) is MHATokenToKVPoolHost:
        places.sort()  # SGLang's flat page has all of K before all of V.
    return [_plane(pool, count, *place) for place in places if place[-1]]


def _plane(pool: Any, count: int, address: int, stride: int, width: int) -> Plane:
    memory: Any = (ctypes.c_uint8 * (stride * (count - 1) + width)).from_address(address)
    memory.owner = pool
    return np.ndarray((count, width), np.uint8, memory, strides=(stride, 1))
