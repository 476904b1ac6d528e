"""Which attention each layer has, in the families whose layers all have attention.

Each function returns a mixer for each layer. Where a configuration lists no `layer_types`, they
are derived as the family's class in transformers derives them.
"""

import re
from collections.abc import Callable

from kvfabric.sizing.models import attention
from kvfabric.sizing.models.config import Config, shown
from kvfabric.sizing.models.states import Kind, Mixer

_SLIDES = {"full_attention": False, "sliding_attention": True}
_GEMMA4_PER_LAYER = {"head_dim", "num_key_value_heads", "num_attention_heads", "sliding_window"}
_V4_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def uniform(config: Config) -> list[Mixer]:
    """Describe a model like Llama or Mistral, where a window applies to every layer."""
    return _sliding_where(config, lambda index: True)


def qwen(config: Config) -> list[Mixer]:
    """Describe a dense Qwen, where a window spares the first `max_window_layers`."""
    first = config.amount("max_window_layers")
    return _sliding_where(config, lambda index: index >= first)


def listed(config: Config) -> list[Mixer]:
    """Describe a model whose windows are understood only if `layer_types` places them."""
    if _has_window(config) and not config.get("layer_types"):
        config.refuse("use_sliding_window but no layer_types")
    return uniform(config)


def multi_query(config: Config) -> list[Mixer]:
    """Describe Falcon or GPTBigCode, where flags decide the number of KV heads."""
    kv_heads = config.count("num_kv_heads", config.count("num_attention_heads"))
    # Falcon's newer models say `multi_query` although they have several KV heads.
    is_new = config.flag("new_decoder_architecture")
    if config.flag("multi_query") and not is_new:
        kv_heads = 1
    return uniform(config.overridden(num_key_value_heads=kv_heads))


def interleaved(config: Config) -> list[Mixer]:
    """Describe a model like Gemma 3 or gpt-oss, where every few layers one has no window."""
    config.accept("sliding_window_size")
    return [_attention(config, slides) for slides in _interleaving(config)]


def full_first(config: Config) -> list[Mixer]:
    """Describe CWM or Granite SWA, where the first of every four layers has no window."""
    return _sliding_where(config, lambda index: index % 4 > 0)


def gemma3n(config: Config) -> list[Mixer]:
    """Describe Gemma 3n, whose last layers read the KV of earlier ones."""
    first_shared = _first_shared_layer(config)
    return [
        _attention(config, slides, is_shared=index >= first_shared)
        for index, slides in enumerate(_interleaving(config))
    ]


def gemma4(config: Config) -> list[Mixer]:
    """Describe Gemma 4, which also gives its full layers fewer and larger heads.

    With `attention_k_eq_v`, keys and values share their weights, but vLLM still keeps both.
    """
    sliding = _interleaving(config)
    sliding[-1] = False  # transformers enforces this
    overrides = _gemma4_overrides(config, sliding)
    first_shared = _first_shared_layer(config)
    mixers = []
    for index, slides in enumerate(sliding):
        layer = config.overridden(**overrides.get(index, {}))
        mixers.append(_attention(layer, slides, is_shared=index >= first_shared))
    return mixers


def llama4(config: Config) -> list[Mixer]:
    """Describe Llama 4, whose layers with rotary positions attend within chunks."""
    chunk = config.amount("attention_chunk_size")
    chunked = (
        config.per_layer("layer_types", {"full_attention": False, "chunked_attention": True})
        or config.per_layer("no_rope_layers", {0: False, 1: True})
        or all_but_every(config, config.count("no_rope_layer_interval"))
    )
    full = attention.grouped(config)
    local = attention.grouped(config, Kind.CHUNKED, chunk) if chunk else full
    return [local if is_chunked else full for is_chunked in chunked]


def mimo_v2(config: Config) -> list[Mixer]:
    """Describe MiMo-V2, whose values are smaller than its keys, and windows have more heads."""
    config.accept("attention_chunk_size", "layer_types", "sliding_window")
    sliding = (
        config.per_layer("hybrid_layer_pattern", {0: False, 1: True})
        or config.per_layer("layer_types", _SLIDES)
        or [index > 0 and (index + 1) % 6 > 0 for index in config.layer_indices()]
    )
    v_head_dim = config.count("v_head_dim")
    full = attention.grouped(config, v_head_dim=v_head_dim)

    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads")
    windowed_layer = config.overridden(
        num_attention_heads=config.count("swa_num_attention_heads", heads),
        num_key_value_heads=config.count("swa_num_key_value_heads", 2 * kv_heads),
        head_dim=config.count("swa_head_dim", attention.head_dim_of(config)),
    )
    window = config.amount("sliding_window_size") or config.count("sliding_window")
    windowed_v_head_dim = config.count("swa_v_head_dim", v_head_dim)
    windowed = attention.grouped(windowed_layer, Kind.WINDOWED, window, windowed_v_head_dim)
    return [windowed if slides else full for slides in sliding]


def deepseek(config: Config) -> list[Mixer]:
    """Describe a model with latent attention. As in vLLM, `index_topk` makes it sparse."""
    top_k = config.amount("index_topk")
    if not top_k:
        config.per_layer("layer_types", {"full_attention": None})
        return [attention.latent(config) for _ in config.layer_indices()]
    names = "indexed_attention", "deepseek_sparse_attention", "full_attention"
    config.per_layer("layer_types", dict.fromkeys(names))
    sparse = attention.latent(config, top_k)
    indexed = sparse + attention.indexer(config)
    return [indexed if has_indexer else sparse for has_indexer in _indexers(config)]


def deepseek_v4(config: Config) -> list[Mixer]:
    """Describe DeepSeek-V4, where each layer has a ratio of compression."""
    config.accept("index_topk", "index_head_dim", "index_n_heads")  # unused without a ratio of 4
    if config.get("compress_rates") not in (None, _V4_RATES):
        config.refuse(f"compress_rates {shown(config.get('compress_rates'))}")
    layers = len(config.layer_indices())
    by_ratio = config.entries("compress_ratios", {0: 0, 4: 4, 128: 128})
    by_name = config.entries("layer_types", {"sliding_attention": 0, **_V4_RATES})
    by_default = [4 if index > 2 and index % 2 else 128 for index in range(layers)]
    ratios = by_name or by_ratio or by_default
    if len(ratios) < layers:
        key = "layer_types" if by_name else "compress_ratios"
        config.fail(f"{key} lists {len(ratios)} layers, but num_hidden_layers is {layers}")
    # Any further ratios are those of the layers for multi-token prediction.
    return [attention.compressed(config, ratio) for ratio in ratios[:layers]]


def all_but_every(config: Config, period: int) -> list[bool]:
    """Mark each layer, except the last of each run of `period` layers."""
    return [(index + 1) % period > 0 for index in config.layer_indices()]


def _has_window(config: Config) -> bool:
    window = config.amount("sliding_window")
    is_on = config.get("use_sliding_window") is None or config.flag("use_sliding_window")
    return window > 0 and is_on


def _attention(config: Config, slides: bool, *, is_shared: bool = False) -> Mixer:
    window = config.count("sliding_window") if slides else None
    kind = Kind.WINDOWED if slides else Kind.FULL
    return attention.grouped(config, Kind.SHARED if is_shared else kind, window)


def _listed_as_sliding(config: Config) -> list[bool]:
    sliding = config.per_layer("layer_types", _SLIDES)
    if any(sliding) and not _has_window(config):
        config.fail("layer_types has sliding_attention, but no sliding_window is in use")
    return sliding


def _sliding_where(config: Config, slides_by_default: Callable[[int], bool]) -> list[Mixer]:
    has_window = _has_window(config)
    by_default = [has_window and slides_by_default(index) for index in config.layer_indices()]
    return [_attention(config, slides) for slides in _listed_as_sliding(config) or by_default]


def _interleaving(config: Config) -> list[bool]:
    config.accept("sliding_window_pattern")
    sliding = _listed_as_sliding(config)
    if not _has_window(config):
        return [False for _ in config.layer_indices()]
    return sliding or all_but_every(config, config.count("sliding_window_pattern"))


def _first_shared_layer(config: Config) -> int:
    first = len(config.layer_indices()) - config.amount("num_kv_shared_layers")
    if first < 1:
        config.fail("num_kv_shared_layers must be less than num_hidden_layers")
    return first


def _gemma4_overrides(config: Config, sliding: list[bool]) -> dict[int, dict[str, int]]:
    """Return the sizes that differ in some layers, from either of the two ways to give them."""
    config.accept("global_head_dim", "num_global_key_value_heads", "attention_k_eq_v")
    if "per_layer_config" not in config.given:
        sizes = {"head_dim": config.count("global_head_dim", 512)}
        kv_heads = config.amount("num_global_key_value_heads")
        if kv_heads and config.flag("attention_k_eq_v"):
            sizes["num_key_value_heads"] = kv_heads
        return {index: sizes for index, slides in enumerate(sliding) if not slides}

    overrides = {}
    layers = config.section("per_layer_config")
    for name in layers.given:
        if not re.fullmatch("[0-9]{1,4}", name) or int(name) >= len(sliding):
            config.fail(f"per_layer_config has {shown(name)}, which is not the index of a layer")
        layer = layers.section(name)
        for key in layer.given.keys() - _GEMMA4_PER_LAYER:
            config.refuse(f"{shown(key)} in per_layer_config")
        overrides[int(name)] = {key: layer.count(key) for key in layer.given}
    return overrides


def _indexers(config: Config) -> list[bool]:
    """Tell for each layer whether it has an indexer, or else reuses an earlier choice."""
    meanings = {"full": True, "F": True, "shared": False, "S": False}
    by_name = config.per_layer("indexer_types", meanings)
    by_pattern = config.per_layer("index_topk_pattern", meanings)
    period = config.count("index_topk_freq", 1)
    offset = config.count("index_skip_topk_offset", 2, least=0)
    by_period = [max(index - offset + 1, 0) % period == 0 for index in config.layer_indices()]
    return by_name or by_pattern or by_period
