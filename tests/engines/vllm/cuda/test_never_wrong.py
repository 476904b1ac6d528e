"""What only a layer itself knows: its heads, its packing and its settings."""

import dataclasses

import numpy as np
import pytest
from vllm import PoolingParams
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.request import Request

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm.identity.scope import scope_of
from kvfabric.engines.vllm.pool import modules
from tests.engines.vllm.cuda.building import Built
from tests.engines.vllm.cuda.families import FAMILIES
from tests.engines.vllm.cuda.trials import (
    folder_with,
    hand_over,
    is_lent,
    is_shared,
    prompt_for,
    start,
)

LLAMA = FAMILIES["Qwen3-32B"] | {"num_key_value_heads": 4, "num_hidden_layers": 2}


def heads_of(engine):
    return [layout.total_heads for layout in engine.halves[0]._worker_side._agent._layouts]


def test_layers_with_one_head_on_each_rank_keep_their_own_counts():
    folder = folder_with(FAMILIES["MiMo-V2-Flash"])
    eight, sixteen = (start(Built(folder, n), disk_cache=f"{folder}/kv") for n in (8, 16))
    assert set(heads_of(eight)) == set(heads_of(sixteen)) == {4, 8}
    assert hand_over(eight, sixteen) is None and is_shared(eight, sixteen)
    # The entries that were stored with the wrong heads name four of them in their windows.
    assert (
        "4 x 64 x 640 bytes of bfloat16 (FLASH_ATTN_DIFFKV; a w" not in eight.worker.cache.form[0]
    )
    assert "8 x 64 x 640 bytes of bfloat16 (FLASH_ATTN_DIFFKV; a w" in eight.worker.cache.form[0]


def drafter_with(**changes):
    return folder_with(LLAMA | {"num_hidden_layers": 1} | changes)


def with_drafter(folder, ranks, method, drafter):
    speculative = {"method": method, "model": drafter, "num_speculative_tokens": 2}
    return Built(folder, ranks, speculative_config=speculative)


def test_a_drafter_has_heads_of_its_own():
    folder = folder_with(LLAMA)
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "head_dim": 128}
    drafter = drafter_with(num_key_value_heads=8, **llama)
    one, eight = (start(with_drafter(folder, ranks, "eagle", drafter)) for ranks in (1, 8))
    assert heads_of(one) == heads_of(eight) == [4, 8]
    assert one.worker.cache.form.layout == eight.worker.cache.form.layout
    assert hand_over(one, eight) is None and hand_over(eight, one) is None


def test_a_drafters_window_that_has_blocks_only_at_its_end_moves():
    folder = folder_with(LLAMA)
    window = {"layer_types": ["sliding_attention"], "sliding_window": 128}
    dflash = {"mask_token_id": 0, "target_layer_ids": [0]}
    drafter = {"architectures": ["DFlashDraftModel"], "dflash_config": dflash, **window}
    built = with_drafter(folder, 1, "dflash", drafter_with(use_sliding_window=True, **drafter))
    managers = [group.manager_cls.__name__ for group in built.plan.kv_cache_groups]
    assert "DFlashSlidingWindowManager" in managers
    one, other = (start(built, lists=True, disk_cache=f"{folder}/kv") for _ in range(2))
    assert hand_over(one, other) is None
    assert is_shared(one, other) and is_lent(one, other)


def test_heads_are_found_in_a_model_that_transformers_implements():
    folder = folder_with(LLAMA)
    one, eight = (start(Built(folder, n, model_impl="transformers")) for n in (1, 8))
    assert heads_of(eight) == [4] and hand_over(one, eight) is None


def test_heads_that_no_module_tells_of_move_only_between_equal_pools(monkeypatch, caplog):
    monkeypatch.setattr(modules, "LAYERWISE_INFO", {})
    folder = folder_with(LLAMA)
    built = Built(folder, 8)
    one, eight, twin = start(Built(folder)), start(built), start(built)
    assert [group.shards for group in eight.side.adapter.groups] == [None]
    assert hand_over(eight, twin) is None
    assert "its KV head count is 8, ours is 4" in hand_over(eight, one)


def test_an_indexer_moves_whole_even_if_no_block_is_zeroed():
    built = Built(folder_with(FAMILIES["DeepSeek-V3.2"]))
    built.plan.needs_kv_cache_zeroing = False
    assert hand_over(start(built), start(built)) is None


@pytest.mark.parametrize("ranks", [1, 16])
def test_a_load_leaves_no_other_layers_bytes_in_its_last_block(ranks):
    """vLLM does not zero the blocks of a load, and a kernel would read old states as NaNs."""
    folder = folder_with(FAMILIES["Qwen3.5-9B"])
    prefiller = start(Built(folder, ranks))
    decoder = start(Built(folder, attention_backend="FLASHINFER"))
    group, layer = next(each for each in decoder._layers if each[1].bytes.shape[2] > 1)
    parts = layer.spec.block_size // layer.bytes.shape[2]
    assert parts > 1
    layer.bytes[: 40 * parts] = 255
    assert hand_over(prefiller, decoder) is None
    last = decoder.tables[group][-1]
    assert last < 40 and not np.all(layer.bytes[last * parts : (last + 1) * parts] == 255, -1).any()


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "DeepSeek-V4.1", "Qwen4-Exp"])
def test_a_decoder_that_has_a_sessions_last_turn_gets_the_rest_of_the_next(name):
    built = Built(folder_with(FAMILIES[name]))
    prefiller, decoder = start(built), start(built)
    prompt = prompt_for(decoder)
    decoder.serve(prompt)
    assert hand_over(prefiller, decoder, [*prompt, *range(30)]) is None
    assert decoder.receipt.transferred_tokens < 100


def test_the_windows_of_compressed_kv_do_not_swell_the_tiers_slots():
    form = start(Built(folder_with(FAMILIES["DeepSeek-V4-Flash"]))).worker.cache.form
    assert form.chunk_bytes == sum(form.content().layer_bytes)


def test_fp8_moves_between_backends_and_sizes():
    folder, fp8 = folder_with(LLAMA), {"kv_cache_dtype": "fp8"}
    one = start(Built(folder, 1, attention_backend="TRITON_ATTN", **fp8))
    assert hand_over(one, start(Built(folder, 8, **fp8))) is None


def test_llama_4s_keys_name_the_tuning_that_its_worker_has_chosen():
    folder = folder_with(FAMILIES["Llama-4-Scout"])

    def scope(context, **options):
        built = Built(folder, max_model_len=context, **options)
        assert scope_of(built.config) != start(built).worker.scope  # Such keys had either.
        return start(built).worker.scope

    short, long = scope(32768, shares_config=False), scope(32769, shares_config=False)
    assert short != long
    assert scope(4096) == short
    assert scope(4096, override_generation_config={"attn_temperature_tuning": True}) == long


def test_llama_4_is_refused_if_its_modules_cannot_be_asked(monkeypatch):
    monkeypatch.setattr(modules, "LAYERWISE_INFO", {})
    with pytest.raises(UsageError, match="cannot tell the model's attn_temperature_tuning"):
        start(Built(folder_with(FAMILIES["Llama-4-Scout"])))


@pytest.mark.parametrize("asked", [None, False])
def test_a_prefill_that_attends_both_ways_uses_no_tier(asked):
    folder = folder_with(FAMILIES["HRM-Text"])
    built = Built(folder, enable_prefix_caching=asked)
    with pytest.raises(UsageError, match=r"disk tier: .*cannot reuse their KV"):
        start(built, disk_cache=f"{folder}/kv")
    engine = start(built, host_cache="64MiB", lists=True)
    assert not engine.worker.cache.tiers and not engine.worker.info.lends


def test_the_tiers_stay_on_where_only_the_user_has_turned_prefix_caching_off():
    folder = folder_with(LLAMA)
    engine = start(Built(folder, enable_prefix_caching=False), disk_cache=f"{folder}/kv")
    assert is_shared(engine, engine)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewerSpec(AttentionSpec):
    interleave: int = 1


@dataclasses.dataclass(frozen=True, slots=True)
class NewerParams(FullAttentionManager.Params):
    stride: int = 1


def with_newer(built, interleave=1, stride=1):
    (group,) = built.plan.kv_cache_groups
    for name, spec in group.kv_cache_specs.items():
        group.kv_cache_specs[name] = NewerSpec(**vars(spec), interleave=interleave)
    group.manager_config = dataclasses.replace(group.manager_config, params=NewerParams(stride))
    return built


def test_an_unknown_field_is_harmless_at_its_default_and_refused_by_name_otherwise():
    folder = folder_with(LLAMA)
    assert hand_over(start(Built(folder)), start(with_newer(Built(folder)))) is None
    with pytest.raises(UsageError, match="NewerSpec has interleave=2"):
        start(with_newer(Built(folder), interleave=2))
    with pytest.raises(UsageError, match="NewerParams has stride=2"):
        start(with_newer(Built(folder), stride=2))


def test_a_model_without_kv_is_scheduled_with_the_connector_idle():
    built = Built(folder_with({"model_type": "bert", "architectures": ["BertModel"]}))
    engine = start(built, lists=True, host_cache="64MiB")
    pooling = PoolingParams(task="embed", extra_kwargs={})
    engine.scheduler.add_request(Request("text", [1, 2, 3], None, pooling))
    assert engine.scheduler.schedule().num_scheduled_tokens == {"text": 3}
    assert not engine.worker.cache.tiers and not engine.worker.info.lends


# Entries that were stored under these names are right, and must still be found.
STORED_FORMS = {
    ("Qwen3-235B-A22B", 16): (
        "vllm: 2 layers of 256 tokens in blocks of 4 x 64 x 512 bytes of bfloat16 (FLASH_ATTN; )"
    ),
    ("DeepSeek-V3.2", 1): (
        "vllm: 6 layers of 256 tokens in blocks of 1 x 64 x 132 bytes of uint8 "
        "(DEEPSEEK_V32_INDEXER; zeroed blocks), 6 layers of 256 tokens in blocks of 1 x 64 x 1152 "
        "bytes of bfloat16 (FLASH_ATTN_MLA_SPARSE; zeroed blocks)"
    ),
    ("MiniMax-M3", 1): (
        "vllm: 1 layers of 256 tokens in blocks of 4 x 128 x 512 bytes of bfloat16 (FLASH_ATTN; ), "
        "3 layers of 256 tokens in blocks of 1 x 128 x 256 bytes of bfloat16 "
        "(MINIMAX_M3_SPARSE_INDEXER; ), 3 layers of 256 tokens in blocks of 4 x 128 x 512 bytes of "
        "bfloat16 (MINIMAX_M3_SPARSE; )"
    ),
    ("Falcon-H1-7B", 1): (
        "vllm: 6 layers of 1600 tokens in blocks of 2 x 1600 x 512 bytes of bfloat16 (FLASH_ATTN; "
        "zeroed blocks), 6 layers of 1600 tokens in blocks of 1 x 1 x 1594368 bytes of "
        "bfloat16,bfloat16 (; recurrent state in 1 pieces of the shapes ((3, 3584), (24, 128, 256))"
        ", whole blocks of the shape (1, 1594368)) in checkpoints of one state"
    ),
}


@pytest.mark.parametrize(("name", "ranks"), STORED_FORMS)
def test_entries_that_were_right_keep_their_keys(name, ranks):
    folder = folder_with(FAMILIES[name])
    engine = start(Built(folder, ranks, shares_config=True))
    assert engine.worker.cache.form.layout == STORED_FORMS[name, ranks]
    # The release's scope was that of a scheduler which had never seen the model.
    untouched = Built(folder, ranks, shares_config=False).config
    del untouched.model_config._kvfabric_configured
    assert engine.worker.scope == scope_of(untouched)
