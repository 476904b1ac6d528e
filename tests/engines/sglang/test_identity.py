"""What the scope of a server covers, under SGLang's own configuration."""

import shutil
from types import SimpleNamespace

import pytest
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_context

from kvfabric.engines.sglang import identity
from kvfabric.kv.identity.weights import is_private
from tests.models import save_tiny_model


@pytest.fixture
def scope_with(tiny_model, monkeypatch):
    def scope_with(**arguments):
        with get_context().override_server_args(**{"model_path": tiny_model} | arguments):
            config = SimpleNamespace(model_name="served-dtype_bfloat16")
            scope = identity.scope_of(config, None, "bfloat16", None, None)
        assert not is_private(scope.revision)
        return scope

    # The tests' models are younger than this process, which a server's never are.
    monkeypatch.setattr("psutil.Process.create_time", lambda _: 4e9)
    return scope_with


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_decoder_swa_bounded_replay", True),
        ("inkling2_loop_num_passes", 3),
        ("inkling2_loop_share_cache", True),
        ("kt_max_deferred_experts_per_token", 2),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("mamba_ssm_dtype", "bfloat16"),
        ("model_impl", "transformers"),
    ],
)
def test_a_setting_that_changes_kv_changes_the_scope(scope_with, name, value):
    assert scope_with(**{name: value}) != scope_with() == scope_with(max_total_tokens=99)


def test_the_scope_covers_the_content_of_ktransformers_weights(scope_with, tmp_path):
    first, copy, other = (
        scope_with(kt_weight_path=save_tiny_model(tmp_path / name, seed=seed))
        for name, seed in [("first", 1), ("copy", 1), ("other", 2)]
    )
    assert scope_with() != first == copy != other


def test_a_hub_model_has_the_commit_that_sglang_loaded(scope_with, hooks, tiny_model, hub):
    loaded = hub.publish("org/moving", tiny_model)
    arguments = "org/moving", hub.folder, ["*.safetensors"], None
    assert loader.download_weights_from_hf(*arguments).endswith(loaded)
    hub.publish("org/moving", tiny_model)
    assert scope_with(model_path="org/moving").revision.startswith(loaded)


@pytest.mark.parametrize("file", ["modeling.py", "hf_quant_config.json"])
def test_the_scope_covers_remote_code_and_a_quantizers_file(scope_with, tiny_model, tmp_path, file):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"auto_map": {"A": "modeling.Model"}}')
    scopes = set()
    for content in ("1", "2"):
        (folder / file).write_text(content)
        scopes.add(scope_with(model_path=str(folder), trust_remote_code=True))
    assert len(scopes) == 2
