"""Having vLLM hash and describe the blocks of a stored chunk, as it would those of a request."""

from typing import Any, NamedTuple

import msgspec
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from kvfabric.cache.format.chunks import Label
from kvfabric.engines.vllm.events.messages import Hashing
from kvfabric.engines.vllm.identity.lora import Lora
from kvfabric.engines.vllm.identity.tags import salted, show_own_salt, tag_hashes

_DYNAMOS_SALT = "dynamo-cache-salt:"


class _Stored(BlockStored, tag=BlockStored.__name__):  # type: ignore[call-arg]
    cache_salt: str | None = None
    """Dynamo otherwise takes the parent's, which it forgets when any medium evicts the parent."""


class Origin(NamedTuple):
    """All that a chunk's hashes depend on, but for its own tokens."""

    salt: str | None
    tag: bytes
    lora: Lora | None
    parent: bytes | None
    """The hash of the block before it, whole and without a tag."""


class Hasher:
    """Makes events with vLLM's own code. It must have its process to itself."""

    def __init__(self, hashing: Hashing) -> None:
        self._hashing = hashing
        kv_cache_utils.NONE_HASH = hashing.none_hash
        size, lookahead = hashing.hash_block_tokens, hashing.lookahead
        function = get_hash_fn_by_name(hashing.algorithm)
        self._hasher = kv_cache_utils.get_request_block_hasher(size, function, lookahead)
        self._pool = BlockPool(
            1, True, size, enable_kv_cache_events=True, num_hash_lookahead_tokens=lookahead
        )
        self._sampling = SamplingParams()

    def describe(self, label: Label, origin: Origin) -> tuple[Any, bytes]:
        """Return the event that stores a chunk's blocks, and the `parent` of the next chunk."""
        size, lora = self._hashing.block_tokens, origin.lora
        tags_hashes = self._hashing.tags_hashes
        # A block of any tokens stands for all before the chunk, since its hash is given.
        before = size if origin.parent else 0
        request = Request(
            "stored",
            [0] * before + label.token_list() + label.lookahead_list(),
            self._sampling,
            None,
            lora_request=lora and LoRARequest(lora.name, lora.number, lora.path),
            cache_salt=origin.salt if tags_hashes else salted(origin.salt, origin.tag),
            block_hasher=self._hasher,
            block_hashes=[origin.parent] * (before // self._hashing.hash_block_tokens),
        )
        last_hash = request.block_hashes[-1]
        if tags_hashes:
            tag_hashes(request, origin.tag)
        blocks = (before + label.token_count) // size
        self._pool.emit_cached_block_events(request, blocks, size, self._hashing.group)
        (theirs,) = self._pool.take_events()
        event = without_first(_Stored(**msgspec.structs.asdict(theirs)), before // size)
        event.kv_cache_spec_kind = self._hashing.kind
        event.kv_cache_spec_sliding_window = self._hashing.window
        if not tags_hashes:
            show_own_salt(event)
        if origin.salt and origin.salt.startswith(_DYNAMOS_SALT):
            event.cache_salt = origin.salt.removeprefix(_DYNAMOS_SALT)
        return event, last_hash

    def removal(self, hashes: list[Any], medium: str) -> Any:
        """Return the event that removes blocks from a medium."""
        return BlockRemoved(hashes, medium, self._hashing.group)


def without_first(event: Any, blocks: int, **changes: Any) -> Any:
    """Return a `BlockStored` that lacks the first blocks of another."""
    if blocks:
        changes["parent_block_hash"] = event.block_hashes[blocks - 1]
        changes["token_ids"] = event.token_ids[blocks * event.block_size :]
        for name in "block_hashes", "extra_keys", "lookahead_token_ids":
            each_block = getattr(event, name)
            changes[name] = each_block and each_block[blocks:]
    return msgspec.structs.replace(event, **changes)
