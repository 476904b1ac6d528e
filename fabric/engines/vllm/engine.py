"""What the parts of the connector's scheduler half know of their engine."""

import asyncio
import os
import secrets
import socket
from typing import Any

from kvfabric.control.messages import Origin, Role, Shard
from kvfabric.engines.vllm.background import Background
from kvfabric.engines.vllm.identity import root_of, scope_of
from kvfabric.engines.vllm.settings import Settings
from kvfabric.engines.vllm.strands import Strand, strands_of
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.keys import Key, prompt_key
from kvfabric.kv.layout import Layout
from kvfabric.worker.events import KVEventBuffer

_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


class Engine:
    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, manager: Any, shards: list[Shard]
    ) -> None:
        self.config, self.settings, self.manager, self.shards = config, settings, manager, shards
        self.role = _ROLES.get(config.kv_transfer_config.kv_role, "both")
        self.name = settings.id or f"{self.role}-{socket.gethostname()}-{os.getpid()}"
        self.incarnation = secrets.token_hex(8)
        self.scope = scope_of(config)
        self.strands: list[tuple[Strand, Layout]] = list(
            zip(strands_of(config, cache_config), shards[0].layouts, strict=True)
        )
        self.hash_block_size = cache_config.hash_block_size
        # A decoder steps back to run the last token. A window or a state cannot step back.
        steps_back = all(strand.kind == "full" for strand, _ in self.strands)
        self.held_back = max(0 if steps_back else 1, config.num_reprefillable_tokens)
        self.shares_prefixes = not (self.held_back or config.num_hash_lookahead_tokens)
        self.origins: dict[str, Origin] = {}
        self.background = Background()
        self.holdings, self.changed = KVEventBuffer(), asyncio.Event()

    def blocks_of(self, request: Any) -> list[list[Any]]:
        """By strand."""
        groups = self.manager.get_blocks(request.request_id).blocks
        return [groups[strand.group] for strand, _ in self.strands]

    def prompt_key(self, request: Any, tokens: int) -> Key:
        return prompt_key(root_of(request, self.scope), request.prompt_token_ids[:tokens])

    def wanted(self, blocks: list[list[Any]], tokens: range) -> list[Wanted]:
        pairs = zip(self.strands, blocks, strict=True)
        return [strand.wanted(each, tokens, layout) for (strand, layout), each in pairs]

    def origin_of(self, request: Any) -> Origin:
        """Where its cached tokens came from. It is filled in as the request goes."""
        return self.origins.setdefault(request.request_id, Origin())
