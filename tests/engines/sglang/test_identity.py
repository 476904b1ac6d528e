"""What the scope of a server covers, under SGLang's own configuration."""

from types import SimpleNamespace

import pytest
from sglang.srt.runtime_context import get_context

from kvfabric.base.huggingface import is_private
from kvfabric.engines.sglang import identity
from tests.models import save_tiny_model


@pytest.fixture
def scope_with(tiny_model, monkeypatch):
    def scope_with(**arguments):
        with get_context().override_server_args(model_path=tiny_model, **arguments):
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
