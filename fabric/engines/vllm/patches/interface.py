"""What the connector uses of vLLM without wrapping it. Little of it is promised to stay.

A name that the connector imports, or reads from one of vLLM's objects, belongs here. Fields that
a KV spec has gained are judged in `pool/groups.py`, where the model's specs are at hand.
"""

from kvfabric.engines.vllm.patches.patch import Needs, Patch

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_BASE = f"{_CONNECTORS}.v1.base"
_SPECS = "vllm.v1.kv_cache_interface"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"

# vLLM calls these. If one were renamed, ours would no longer be called, and nothing would say so.
_HOOKS = (
    "__init__(vllm_config, role, kv_cache_config)",
    "kv_cache_access(kv_transfer_config)",
    "supports_lookahead_block_hashes(kv_transfer_config)",
    "get_required_kvcache_layout(vllm_config)",
    "build_kv_connector_stats(data)",
    "build_prom_metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)",
    "shutdown()",
    "set_xfer_handshake_metadata(metadata)",
    "set_xfer_handshake_metadata_pp_aware(metadata)",
    "reset_cache()",
    "on_new_request(request)",
    "may_load_async(request)",
    "get_num_new_matched_tokens(request, num_computed_tokens)",
    "get_external_cache_hit_sources(request, num_external_tokens)",
    "get_loaded_kv_cache_group_ids(request)",
    "update_state_after_alloc(request, blocks, num_external_tokens)",
    "build_connector_meta(scheduler_output)",
    "update_connector_output(connector_output)",
    "request_finished(request, block_ids)",
    "has_pending_push_work()",
    "get_kv_connector_stats()",
    "register_kv_caches(kv_caches)",
    "unregister_kv_caches()",
    "restore_kv_caches()",
    "get_handshake_metadata()",
    "bind_connector_metadata(connector_metadata)",
    "start_load_kv(forward_context)",
    "wait_for_layer_load(layer_name)",
    "save_kv_layer(layer_name, kv_layer, attn_metadata)",
    "finish_forward()",
    "wait_for_save()",
    "get_transfer_results(finished_req_ids)",
    "build_connector_worker_meta()",
)

_OF_CONNECTORS = (
    Needs(f"{_BASE}:KVConnectorBase_V1", calls=_HOOKS, exact=True),
    Needs(
        f"{_BASE}:KVConnectorBase_V1",
        "role _kv_cache_config _kv_cache_manager",
    ),
    Needs(
        f"{_BASE}:SupportsHMA",
        calls=["request_finished_all_groups(request, block_ids)"],
        exact=True,
    ),
    Needs(_BASE, "KVConnectorHandshakeMetadata KVConnectorMetadata"),
    Needs(f"{_BASE}:KVConnectorRole", "SCHEDULER"),
    Needs(f"{_BASE}:KVConnectorWorkerMetadata", calls=["aggregate(other)"], exact=True),
    Needs(
        f"{_BASE}:KVConnectorTransferResults", "finished_sending finished_recving failed_recving"
    ),
    Needs(
        f"{_CONNECTORS}.v1.metrics:KVConnectorStats",
        "data",
        ["reset()", "is_empty()", "aggregate(other)", "reduce()"],
        exact=True,
    ),
    Needs(
        f"{_CONNECTORS}.v1.metrics:KVConnectorPromMetrics",
        "_labelnames _counter_cls _histogram_cls per_engine_labelvalues",
        ["observe(transfer_stats_data, engine_idx)"],
        exact=True,
    ),
    Needs("vllm.config.kv_transfer:KVCacheAccess", "REGISTERS LEGACY_IPC EXPORTS_FABRIC"),
    Needs("vllm.v1.metrics.cache_hit_source:CacheHitSource", "P2P HOST DISK"),
    Needs(f"{_BASE}:KVConnectorBase_V1", "has_unordered_loads", since=(0, 36)),
    Needs("vllm.v1.outputs:KVConnectorOutput", "finished_sending kv_connector_worker_meta"),
    Needs("vllm.v1.core.sched.output:SchedulerOutput", "num_scheduled_tokens preempted_req_ids"),
)

_OF_REQUESTS = (
    Needs(
        "vllm.v1.request:Request",
        """request_id status prompt_token_ids prompt_embeds all_token_ids _all_token_ids max_tokens
        num_tokens num_prompt_tokens num_output_tokens num_computed_tokens num_in_flight_tokens
        sampling_params kv_transfer_params cache_salt lora_request mm_features block_hashes
        _block_hasher shared_prefix_boundary skip_reading_external_kv""",
        [
            "update_block_hashes()",
            "truncate_block_hashes(hash_block_size, num_hash_lookahead_tokens)",
        ],
    ),
    Needs(
        "vllm.v1.request:RequestStatus",
        """WAITING WAITING_FOR_REMOTE_KVS WAITING_FOR_STREAMING_REQ
        FINISHED_STOPPED FINISHED_LENGTH_CAPPED FINISHED_ERROR""",
    ),
    Needs("vllm.sampling_params:SamplingParams", "extra_args"),
    Needs("vllm.multimodal.inputs:MultiModalFeatureSpec", "identifier mm_position data"),
    Needs("vllm.multimodal.inputs:MultiModalKwargsItem", calls=["get_data()"]),
    Needs("vllm.multimodal.hasher:MultiModalHasher", "hash_kwargs"),
    Needs(
        "vllm.config.multimodal:MultiModalConfig",
        """mm_processor_cache_gb mm_processor_cache_type mm_processor_kwargs media_io_kwargs
        video_pruning_rate video_pruning_method mm_encoder_attn_dtype mm_encoder_fp8_scale_path""",
    ),
    Needs("vllm.multimodal.inputs:PlaceholderRange", "offset length"),
    Needs(
        "vllm.lora.request:LoRARequest",
        "lora_name lora_int_id lora_path load_inplace is_3d_lora_weight",
    ),
    Needs("vllm.lora.utils", calls=["get_adapter_absolute_path(lora_path)"]),
)

_OF_BLOCKS = (
    Needs(
        "vllm.v1.core.kv_cache_manager:KVCacheManager",
        "block_pool coordinator usage",
        ["get_blocks(request_id)"],
    ),
    Needs("vllm.v1.core.kv_cache_manager:KVCacheBlocks", "blocks"),
    Needs("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator", "single_type_managers"),
    Needs(
        "vllm.v1.core.block_pool:BlockPool",
        "blocks null_block cached_block_hash_to_block",
        [
            "touch(blocks)",
            "free_blocks(ordered_blocks, evict_first=)",
            "evict_blocks(block_ids)",
            "get_num_free_blocks()",
        ],
    ),
    Needs(
        "vllm.v1.core.kv_cache_utils:KVCacheBlock",
        "block_id block_hash block_hash_num_tokens is_null",
    ),
    Needs(
        f"{_MANAGERS}:SingleTypeKVCacheManager",
        "enable_caching max_admission_blocks_per_request",
        ["get_num_skipped_tokens(num_computed_tokens)"],
    ),
    Needs(f"{_MANAGERS}:ChunkedLocalAttentionManager", "attention_chunk_size"),
    Needs(f"{_MANAGERS}:MambaManager", "num_speculative_blocks"),
    Needs(f"{_MANAGERS}:MambaManager", calls=["cache_blocks_on_free(request)"], since=(0, 35)),
    Needs(
        "vllm.v1.kv_cache_interface:KVCacheConfig",
        "kv_cache_groups transfer_group_ids hash_block_size",
    ),
    Needs(
        "vllm.v1.kv_cache_interface:KVCacheGroup",
        "layer_names kv_cache_specs manager_cls manager_config prefix_cacheable host_resident",
        since=(0, 35),
    ),
)

_OF_LAYERS = (
    Needs(
        f"{_SPECS}:AttentionSpec",
        """block_size dtype head_size num_heads num_head_slots max_tp_shards kv_quant_mode
        state_content_bytes tokens_per_state""",
    ),
    Needs(f"{_SPECS}:KVQuantMode", "NONE FP8_PER_TENSOR"),
    Needs(f"{_SPECS}:MambaSpec", "shapes dtypes tp_replicated"),
    Needs(
        f"{_SPECS}:MambaSpec",
        "component_specs components",
        ["slice_for_tp_transfer(cache)"],
        since=(0, 36),
    ),
    Needs(f"{_SPECS}:ComponentSpec", "max_tp_shards", since=(0, 36)),
    Needs(f"{_SPECS}:ManagerConfig", "params", since=(0, 35)),
    Needs(f"{_SPECS}:KVCacheConfig", "needs_kv_cache_zeroing"),
    Needs(_SPECS, "MLAAttentionSpec"),
    Needs("vllm.config:CompilationConfig", "static_forward_context"),
    Needs("vllm.model_executor.layers.attention", "Attention"),
    Needs("vllm.model_executor.model_loader.reload.layerwise", "LAYERWISE_INFO"),
)

_OF_THE_ENGINE = (
    Needs(
        "vllm.config:VllmConfig",
        """instance_id model_config cache_config parallel_config load_config lora_config
        speculative_config kv_transfer_config kv_events_config aux_output_config
        num_hash_lookahead_tokens num_prefill_lookahead_tokens""",
        ["try_verify_and_update_config()"],
    ),
    Needs("vllm.config:AuxOutputConfig", "enabled"),
    Needs("vllm.config:ModelConfig", "is_prefix_caching_supported"),
    Needs("vllm.config:SchedulerConfig", "enable_chunked_prefill"),
    Needs(
        "vllm.config:CacheConfig",
        """cache_dtype enable_prefix_caching prefix_cache_retention_interval
        kv_cache_dtype_skip_layers""",
    ),
    Needs(
        "vllm.config:KVTransferConfig",
        "engine_id kv_role kv_connector_extra_config kv_load_failure_policy",
    ),
    Needs(
        "vllm.config:LoRAConfig",
        """max_cpu_loras target_modules lora_dtype enable_tower_connector_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras""",
    ),
    Needs("vllm.config:LoRAConfig", "enable_embedding_modules", since=(0, 35)),
    Needs(
        "vllm.config:ParallelConfig",
        """tensor_parallel_size pipeline_parallel_size use_ubatching data_parallel_size
        data_parallel_index data_parallel_rank_local data_parallel_backend
        data_parallel_external_lb data_parallel_hybrid_lb""",
    ),
    Needs(
        "vllm.distributed.parallel_state",
        calls=["get_pp_group()", "get_tensor_model_parallel_rank()"],
    ),
    Needs(f"{_CONNECTORS}.utils", "get_current_attn_backends"),
    Needs("vllm.platforms", "current_platform"),
    Needs("vllm.envs", "VLLM_USE_MODELSCOPE VLLM_BATCH_INVARIANT"),
)

PATCH = Patch(
    "interface",
    [*_OF_CONNECTORS, *_OF_REQUESTS, *_OF_BLOCKS, *_OF_LAYERS, *_OF_THE_ENGINE],
    loss="it cannot follow vLLM's requests and blocks",
    is_guard=True,
)
