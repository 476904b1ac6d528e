"""What the parts of the connector's scheduler half know of their engine."""

import os
import secrets
import socket
from typing import Any

from kvfabric.control.messages import Role, Shard
from kvfabric.engines.vllm.background import Background
from kvfabric.engines.vllm.identity import root_of, scope_of
from kvfabric.engines.vllm.settings import Settings
from kvfabric.engines.vllm.strands import Strand, strands_of
from kvfabric.kv.keys import Key, prompt_key
from kvfabric.kv.layout import Layout
from kvfabric.scheduler.scheduler import POOL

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
        self.background = Background()

    def blocks_of(self, request: Any) -> list[list[Any]]:
        """By strand."""
        groups = self.manager.get_blocks(request.request_id).blocks
        return [groups[strand.group] for strand, _ in self.strands]

    def prompt_key(self, request: Any, tokens: int) -> Key:
        return prompt_key(root_of(request, self.scope), request.prompt_token_ids[:tokens])

    def hits_of(self, request: Any, computed: int) -> dict[str, int]:
        """Where the tokens came from that it has when it first runs."""
        return {POOL: computed} if computed else {}
