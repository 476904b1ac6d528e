"""What one attention layer keeps, for each kind of attention."""

from kvfabric.sizing.models.config import Config
from kvfabric.sizing.models.states import FixedState, Kind, Mixer, Shards, TokenState

_FP8_BLOCK = 128  # vLLM keeps one float32 scale for this many fp8 values
_FLOAT32_BYTES = 4


def head_dim_of(config: Config) -> int:
    """Return the size of a head of keys, which is an equal share of the width unless given."""
    share = config.count("hidden_size") // config.count("num_attention_heads")
    head_dim = config.count("head_dim", share)
    if not head_dim:
        config.reject("hidden_size", "at least num_attention_heads")
    return head_dim


def grouped(
    config: Config,
    kind: Kind = Kind.FULL,
    window: int | None = None,
    v_head_dim: int | None = None,
) -> Mixer:
    """Describe multi-head, grouped-query or multi-query attention."""
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.fail(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    head_dim = head_dim_of(config)
    head_values = head_dim + (v_head_dim or head_dim)
    kept_heads = 0 if kind is Kind.SHARED else kv_heads
    state = TokenState(
        kind=kind,
        kv_heads=kept_heads,
        head_values=head_values,
        pair_flops=2 * heads * head_values,
        window=window,
    )
    return Mixer((state,), config.count("hidden_size") * (heads + kept_heads) * head_values)


def latent(config: Config, top_k: int | None = None) -> Mixer:
    """Describe multi-head latent attention (MLA), which keeps one vector for all heads."""
    config.accept("num_key_value_heads", "head_dim", "qk_head_dim", "q_head_dim")
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    rank = config.count("kv_lora_rank")
    rope = config.count("qk_rope_head_dim", least=0)
    nope = config.count("qk_nope_head_dim")
    v_head_dim = config.count("v_head_dim")

    # A dense prefill expands the latent into heads. A sparse one attends to the latent itself.
    pair_values = 2 * rank + rope if top_k else nope + rope + v_head_dim
    # This is vLLM's fp8_ds_mla layout, whose rotary part stays in 16 bits.
    packed_bytes = _with_scales(rank) + 2 * rope
    state = TokenState(
        kind=Kind.LATENT,
        kv_heads=1,
        head_values=rank + rope,
        pair_flops=2 * heads * pair_values,
        top_k=top_k,
        fp8_head_bytes=packed_bytes if top_k else None,
    )

    q_rank = config.amount("q_lora_rank")
    q_width = heads * (nope + rope)
    queries = q_rank * (hidden + q_width) if q_rank else hidden * q_width
    keys_and_values = hidden * (rank + rope) + rank * heads * (nope + v_head_dim)
    return Mixer((state,), queries + keys_and_values + heads * v_head_dim * hidden)


def indexer(config: Config, tokens_per_row: int = 1) -> Mixer:
    """Describe the indexer of DeepSeek's sparse attention, which scores every row of its own."""
    heads = config.count("index_n_heads")
    head_dim = config.count("index_head_dim")
    state = TokenState(
        kind=Kind.INDEXER,
        kv_heads=1,
        head_values=head_dim,
        pair_flops=2 * heads * head_dim,
        tokens_per_row=tokens_per_row,
        fp8_head_bytes=_with_scales(head_dim),
    )
    queries = config.amount("q_lora_rank") * heads * head_dim
    return Mixer((state,), queries + config.count("hidden_size") * (head_dim + heads))


def compressed(config: Config, ratio: int) -> Mixer:
    """Describe a layer of DeepSeek-V4: a short window, and a row for each `ratio` tokens.

    A ratio of 0 leaves only the window, and a ratio of 4 adds an indexer.
    """
    if config.count("num_key_value_heads", 1) != 1:
        config.refuse("compressed attention and several num_key_value_heads")
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim")
    # In vLLM's fp8_ds_mla layout, the rotary part stays in 16 bits, and scales take 8 bytes.
    packed_bytes = head_dim + config.count("qk_rope_head_dim", 64) + 8

    def rows(kind: Kind, window: int | None, tokens_per_row: int, top_k: int | None) -> TokenState:
        return TokenState(
            kind=kind,
            kv_heads=1,
            head_values=head_dim,  # one vector serves as both key and value
            pair_flops=4 * heads * head_dim,
            window=window,
            tokens_per_row=tokens_per_row,
            top_k=top_k,
            fp8_head_bytes=packed_bytes,
        )

    queries = config.count("q_lora_rank") * (hidden + heads * head_dim)
    outputs = config.count("o_lora_rank") * (heads * head_dim + config.count("o_groups") * hidden)
    recent = rows(Kind.WINDOWED, config.count("sliding_window"), 1, None)
    mixer = Mixer((recent,), queries + hidden * head_dim + outputs)
    if not ratio:
        return mixer

    top_k = config.count("index_topk") if ratio == 4 else None
    mixer += Mixer((rows(Kind.COMPRESSED, None, ratio, top_k),))
    mixer += _compressor(hidden, head_dim, ratio)
    if top_k:
        mixer += indexer(config, ratio)
        mixer += _compressor(hidden, config.count("index_head_dim"), ratio)
    return mixer


def _compressor(hidden: int, head_dim: int, ratio: int) -> Mixer:
    """Describe the values and scores of the tokens that wait to be compressed into a row."""
    overlap = 2 if ratio == 4 else 1
    width = 2 * overlap * head_dim
    waiting = Shards(1, overlap * ratio * width * _FLOAT32_BYTES)
    return Mixer((FixedState(Kind.COMPRESSOR, (waiting,)),), hidden * width)


def _with_scales(values: int) -> int:
    return values + values // _FP8_BLOCK * _FLOAT32_BYTES
