"""What is reused as adapters and weights change, with vLLM's real scheduler and `EngineCore`."""

import contextlib
import hashlib
import json
import shutil
from unittest import mock

import msgspec
import pytest
from vllm import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore

from kvfabric.control.routing import SALT_IN_XARGS
from kvfabric.engines.vllm.identity import lora as lora_module
from kvfabric.engines.vllm.identity.scope import scope_of
from kvfabric.kv.identity.weights import identity
from tests.engines.vllm.adapters import train
from tests.engines.vllm.stepped import SteppedEngine, run
from tests.engines.vllm.test_scheduler import (
    PREFILL,
    fetching,
    finish,
    prefilled,
    prompt_of,
    streamed,
)

PROMPT = prompt_of(100)
NOTHING, CHUNKS = 0, 96


@pytest.fixture
def start(model, tmp_path):
    """Engines share one disk, unless told otherwise. `core` has no workers behind it."""
    with contextlib.ExitStack() as stack:

        def start(role="kv_both", **settings):
            settings = {"disk_cache": str(tmp_path / "kv"), "chunk_tokens": 32} | settings
            engine = stack.enter_context(contextlib.closing(SteppedEngine(model, role, **settings)))
            engine.core = EngineCore.__new__(EngineCore)
            engine.core.scheduler, engine.core.model_executor = engine.scheduler, mock.Mock()
            return engine

        yield start


def settle(engine, request):
    run([engine], lambda: request.is_finished() and not engine.blocks_in_use)
    engine.worker.loop.run(engine.worker.cache.flush())


def reused(engine, **more):
    """Run the prompt to its end, and count the tokens that came from any cache."""
    settle(engine, request := engine.add(PROMPT, **more))
    return len(PROMPT) - engine.computed[request.request_id]


def from_tiers(engine, **more):
    assert engine.core.reset_prefix_cache()
    return reused(engine, **more)


def update(engine, version=None):
    engine.core.collective_rpc("update_weights")
    if version is not None:
        engine.core.set_weight_version(version)


def added(engine, path, number=1, name="tuned", **more):
    engine.core.add_lora(LoRARequest(name, number, path, **more))
    return LoRARequest(name, number, path)


def test_a_salt_in_vllm_xargs_keeps_the_pool_and_the_tiers_apart(start):
    engine = start()
    reused(engine)
    assert reused(engine, xargs={SALT_IN_XARGS: "one"}) == NOTHING
    assert reused(engine, xargs={SALT_IN_XARGS: "another"}) == NOTHING
    assert from_tiers(engine, salt="one") == CHUNKS


# ---- adapters ----


def test_after_a_restart_an_adapter_hits_by_its_content(start, tmp_path):
    first = start(loras=2)
    assert reused(first, lora=added(first, train(tmp_path / "a", 1))) == NOTHING
    retrained, copy = train(tmp_path / "a", 2), train(tmp_path / "b", 1)
    second = start(loras=2)
    assert reused(second, lora=added(second, retrained)) == NOTHING
    assert reused(second, lora=LoRARequest("never added", 2, copy)) == CHUNKS
    assert reused(second) == NOTHING


@pytest.mark.parametrize("again", [{"load_inplace": True}, {"number": 2}])
def test_an_adapter_loaded_again_hits_the_pool_only_with_new_blocks(start, tmp_path, again):
    engine = start(loras=2, disk_cache=None)
    reused(engine, lora=added(engine, train(tmp_path / "a", 1)))
    lora = added(engine, train(tmp_path / "a", 2), **again)
    assert [reused(engine, lora=lora) for _ in range(2)] == [NOTHING, CHUNKS]


def test_an_adapter_that_vllm_keeps_is_hashed_once_and_outlives_its_files(start, tmp_path):
    engine = start(loras=1)
    with mock.patch.object(lora_module, "digest_of", wraps=lora_module.digest_of) as digest_of:
        lora = added(engine, train(tmp_path / "a", 1))
        reused(engine, lora=lora)
        added(engine, train(tmp_path / "a", 2))  # vLLM has that id, and so reads nothing.
        shutil.rmtree(tmp_path / "a")
        assert (from_tiers(engine, lora=lora), digest_of.call_count) == (CHUNKS, 1)


@pytest.mark.parametrize("cause", ["crowded out", "removed", "failed"])
def test_an_adapter_that_vllm_may_have_read_again_is_not_cached(start, tmp_path, cause, caplog):
    engine = start(loras=1)
    lora = added(engine, train(tmp_path / "a", 1))
    reused(engine, lora=lora)
    path = train(tmp_path / "a", 2)
    if cause == "crowded out":
        added(engine, train(tmp_path / "b", 3), 2, "other")
    elif cause == "removed":
        engine.core.remove_lora(1)
    else:
        engine.core.model_executor.add_lora.side_effect = [OSError("on one rank"), True]
        with pytest.raises(OSError, match="on one rank"):
            added(engine, path, load_inplace=True)
    assert [reused(engine, lora=lora), from_tiers(engine, lora=lora)] == [NOTHING, NOTHING]
    assert caplog.text.count("cannot tell which weights vLLM has for the adapter 'tuned'") == 1
    added(engine, path, load_inplace=True)
    assert [reused(engine, lora=lora), from_tiers(engine, lora=lora)] == [NOTHING, CHUNKS]


def test_files_that_change_before_a_lazy_load_mislabel_nothing(start, tmp_path):
    engine = start(loras=2)
    lora = LoRARequest("tuned", 1, train(tmp_path / "a", 1))
    request = engine.add(PROMPT, params=dict(PREFILL), lora=lora)
    run([engine], lambda: request.num_computed_tokens)
    train(tmp_path / "a", 2)
    settle(engine, request)
    assert engine.replies[request.request_id].kv_transfer_params is None
    assert reused(engine, lora=added(engine, train(tmp_path / "b", 1), 2, "copy")) == NOTHING


@pytest.mark.parametrize(("seed", "computed"), [(1, 1), (2, 100)])
def test_an_adapters_kv_is_handed_over_only_to_equal_weights(start, tmp_path, seed, computed):
    engines = [start(role, loras=1, disk_cache=None) for role in ("kv_producer", "kv_consumer")]
    prefiller, decoder = engines
    theirs = LoRARequest("tuned", 1, train(tmp_path / "a", 1))
    prefiller.add(PROMPT, params=PREFILL | {"kvfabric": {"job": "job"}}, lora=theirs)
    ticket = msgspec.to_builtins(prefiller.worker.info.ticket("job"))
    params = {"do_remote_prefill": True, "kvfabric": {"ticket": ticket}}
    ours = added(decoder, train(tmp_path / "b", seed))
    finish(engines, decoder.add(PROMPT, 4, params, lora=ours), PROMPT, computed)


# ---- resets and updates ----


def test_only_a_reset_of_the_connector_leaves_the_tiers_behind(start):
    engine = start(host_cache="1MiB")
    assert [reused(engine), from_tiers(engine)] == [NOTHING, CHUNKS]
    for _ in range(2):
        assert engine.core.reset_prefix_cache(reset_connector=True)
        assert [reused(engine), from_tiers(engine)] == [NOTHING, CHUNKS]


def test_a_reset_stops_lending_but_not_handoffs(start):
    engines = peer, engine = [start(r, disk_cache=None) for r in ("kv_producer", "kv_consumer")]
    reused(peer)
    assert engine.core.reset_prefix_cache(reset_connector=True)
    finish(engines, engine.add(PROMPT, 4, fetching(peer, PROMPT)), PROMPT, computed=100)
    other = prompt_of(100, 1)
    finish(engines, streamed(peer, engine, other)[1], other, computed=1)


@pytest.mark.parametrize("method", ["reload_weights", "a_trainers_own", len])
def test_new_weights_share_nothing_with_the_old(start, method):
    old = start()
    reused(old)
    old.core.collective_rpc("get_model_inspection")
    assert from_tiers(old) == CHUNKS
    old.core.collective_rpc(method)
    assert [reused(old), from_tiers(old)] == [NOTHING, CHUNKS]
    reused(old, salt="only the new weights")
    restarted = start()
    assert [reused(restarted), reused(restarted, salt="only the new weights")] == [CHUNKS, NOTHING]


def test_a_request_that_runs_through_an_update_leaves_nothing(start, tmp_path):
    engine = start()
    request = engine.add(PROMPT)
    run([engine], lambda: request.num_computed_tokens)
    update(engine)
    settle(engine, request)
    assert not list(tmp_path.rglob("kv-*")) and reused(engine) == NOTHING


def test_a_request_that_waits_through_an_update_hits_nothing_old(start):
    engine = start()
    reused(engine)
    request = engine.add(PROMPT, 4)
    update(engine)
    finish([engine], request, PROMPT, computed=100)


def test_old_kv_is_neither_handed_over_nor_lent_to_new_weights(start):
    engines = peer, engine = [start(r, disk_cache=None) for r in ("kv_producer", "kv_consumer")]
    waiting = engine.add(PROMPT, 4, prefilled(peer, PROMPT))
    update(engine)
    finish(engines, waiting, PROMPT, computed=100)
    for params in (prefilled, fetching):
        assert engine.core.reset_prefix_cache()
        finish(engines, engine.add(PROMPT, 4, params(peer, PROMPT)), PROMPT, computed=100)


def test_a_prefill_that_runs_through_an_update_is_not_handed_over(start):
    engines = peer, engine = [start(r, disk_cache=None) for r in ("kv_producer", "kv_consumer")]
    theirs, ours = streamed(peer, engine, PROMPT)
    run(engines, lambda: theirs.num_computed_tokens)
    update(peer)
    finish(engines, ours, PROMPT, computed=100)


@pytest.mark.parametrize(("named", "shared"), [("run-7", CHUNKS), (None, NOTHING)])
def test_updates_are_shared_under_a_version_of_a_named_run(start, named, shared):
    one, other = (start(weights_revision=named) for _ in range(2))
    for engine in (one, other):
        update(engine, "1")
        assert engine.core.reset_prefix_cache(reset_connector=True)
    reused(one)
    one.core.set_weight_version("1")
    handoff = prompt_of(100, 1)
    finish([one, other], streamed(one, other, handoff)[1], handoff, 1 if named else 100)
    (third := start(weights_revision=named)).core.set_weight_version("1")
    assert reused(third) == shared
    update(one, "1")
    assert reused(one) == NOTHING


# ---- models ----


def config_of(model, **more):
    return EngineArgs(model, dtype="float32", max_model_len=256, **more).create_engine_config()


def test_an_ordinary_model_has_the_scope_that_the_first_release_gave_it(model):
    config = config_of(model)
    ignored = "_name_or_path", "transformers_version", "_commit_hash", "dtype"
    settings = config.model_config.hf_config.to_dict()
    text = json.dumps(
        [{k: v for k, v in settings.items() if k not in ignored}, None, False], default=str
    )
    expected = f"{identity(model)[1]}+{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    assert (scope_of(config).model, scope_of(config).revision) == ("folder", expected)


def test_weights_from_elsewhere_are_shared_only_under_a_name(model):
    one, other, loader = (config_of(model) for _ in range(3))
    one.model_config.model_weights = "s3://bucket/one"
    other.model_config.model_weights = "s3://bucket/other"
    loader.load_config.load_format = "tensorizer"
    for config in (one, loader):
        assert scope_of(config) != scope_of(config)
        assert scope_of(config, "1") == scope_of(config, "1") != scope_of(config, "2")
    assert scope_of(one, "1") != scope_of(other, "1")


def test_a_separate_configuration_and_rare_options_change_the_scope(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "other")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    skipping = config_of(model)
    skipping.cache_config.kv_cache_dtype_skip_layers = ["0"]
    configs = [config_of(model), config_of(model, hf_config_path=str(folder)), skipping]
    assert len({scope_of(each) for each in [*configs, config_of(model, load_format="pt")]}) == 4


def test_weights_written_after_vllm_began_to_load_are_not_shared(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "copy")
    config = config_of(str(folder))
    assert scope_of(config) == scope_of(config_of(model))
    (folder / "model.safetensors").write_text("retrained")
    assert scope_of(config).revision.startswith("unnamed-")


@pytest.mark.parametrize("file", ["modeling.py", "quantize_config.json"])
def test_remote_code_and_a_quantizers_file_change_the_scope(model, tmp_path, file):
    folder = shutil.copytree(model, tmp_path / "copy")
    (folder / "processor_config.json").write_text('{"auto_map": {"A": "modeling.Model"}}')
    scopes = []
    for content in "112":
        (folder / file).write_text(content)
        config = config_of(str(folder), trust_remote_code=True)
        config.model_config.quantization = "gptq"
        scopes.append(scope_of(config))
    assert scopes[0] == scopes[1] != scopes[2]
