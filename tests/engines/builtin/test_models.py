"""Which models the built-in engine serves, and how it refuses the rest."""

import asyncio

import pytest
import torch
import transformers

from kvfabric.base.errors import UsageError
from kvfabric.engines.builtin import runner
from kvfabric.engines.builtin.runner import Runner
from kvfabric.worker.options import WorkerOptions
from tests.engines.builtin.harness import generate, service
from tests.models import LLAMA, SMOLLM, random_prompt, reference_tokens, save_tiny_model

GPT = {"n_embd": 64, "n_layer": 2, "n_head": 4}
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MLA = LLAMA | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "first_k_dense_replace": 3,
}
SERVED = {
    "qwen3": LLAMA | {"head_dim": 32},
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 8},
    "gpt_neox": SMALL | {"intermediate_size": 64},
    "opt": SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.3},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "falcon": SMALL,
    "mixtral": LLAMA | {"num_local_experts": 2},
    "deepseek_v3": MLA,
}


async def assert_matches_transformers(model, prompts, count):
    async with service(model, "prefill") as prefiller, service(model, "decode") as decoder:
        results = await asyncio.gather(*(generate(decoder, p, count, prefiller) for p in prompts))
    for prompt, (tokens, receipt, _) in zip(prompts, results, strict=True):
        assert tokens == reference_tokens(model, prompt, count)
        assert (receipt.transferred_tokens, receipt.recomputed_tokens) == (len(prompt) - 1, 1)


@pytest.mark.parametrize("kind", SERVED)
async def test_an_architecture_matches_transformers(tmp_path, kind):
    model = save_tiny_model(tmp_path, kind, **SERVED[kind])
    await assert_matches_transformers(model, [random_prompt(n, n) for n in (5, 33, 300)], 8)


@pytest.mark.parametrize("model", [SMOLLM, "distilbert/distilgpt2"])
async def test_a_real_model_matches_transformers(model):
    text = "The quick brown fox jumps over the lazy dog, and then it runs into the forest. " * 3
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text)
    lengths = (2, 15, 16, 17, 18, 32, 33)
    await assert_matches_transformers(model, [tokens[i : i + n] for i, n in enumerate(lengths)], 6)


def load(model, **options):
    return Runner(WorkerOptions(model, **options), torch.device("cpu"))


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("mistral", LLAMA | {"sliding_window": 32}, "sliding-window.*--max-model-len 32"),
        ("mamba", {"hidden_size": 16, "num_hidden_layers": 1}, "cannot serve"),
        ("lfm2", LLAMA | {"layer_types": ["conv", "full_attention", "conv"]}, "not full attention"),
        ("bert", SMALL, "not a causal language model"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, kind, settings, reason):
    with pytest.raises(UsageError, match=reason):
        load(save_tiny_model(tmp_path, kind, **settings))


def test_a_window_that_never_slides_is_served(tmp_path):
    model = save_tiny_model(tmp_path, "mistral", **LLAMA, sliding_window=32)
    assert load(model, max_model_len=32).context == 32


def test_a_folder_is_named_by_its_weights(tmp_path, tiny_model):
    assert load(save_tiny_model(tmp_path / "same")).revision == load(tiny_model).revision
    assert load(save_tiny_model(tmp_path / "other", seed=1)).revision != load(tiny_model).revision


def test_a_pool_too_small_for_anything_is_refused(tiny_model):
    with pytest.raises(UsageError, match="needs at least"):
        load(tiny_model, kv_memory=1000)


def test_a_hub_model_has_the_commit_that_was_loaded(tiny_model, hub, monkeypatch):
    loaded, load_model = hub.publish("org/moving", tiny_model), runner.load_model

    def load_while_the_branch_moves(*arguments):
        model = load_model(*arguments)
        hub.publish("org/moving", tiny_model)
        return model

    monkeypatch.setattr(runner, "load_model", load_while_the_branch_moves)
    assert Runner(WorkerOptions("org/moving"), torch.device("cpu")).revision == loaded
