"""The transfer engine and its hooks, without servers. disaggregated/ has whole pairs."""

import os
import pkgutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine as shared
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context

from kvfabric.base.errors import UsageError
from kvfabric.engines.sglang.transfer import mount
from kvfabric.engines.sglang.transfer.engine import KVFabricTransferEngine
from tests.transports.writes.sides import SIZE, FarSide, call_for, sglang_calls, write_and_check

TARGETS = [target for target, _, _ in mount.HOOKS]


def test_without_the_setting_nothing_is_hooked(hooks):
    assert not HookRegistry._patched & set(TARGETS)
    assert "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S" not in os.environ


@pytest.fixture
def mounted(hooks, monkeypatch):
    """SGLang applies our hooks, and Mooncake's engine is a stand-in that only says who made it."""
    for target in TARGETS:
        owner, _, name = target.rpartition(".")
        monkeypatch.setattr(pkgutil.resolve_name(owner), name, pkgutil.resolve_name(target))
    monkeypatch.setattr("sglang.srt.plugins.hook_registry._propagate_patch", lambda *_: 0)
    monkeypatch.setattr(HookRegistry, "_hooks", HookRegistry._hooks.copy())
    monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched.copy())
    monkeypatch.setattr(shared, "MooncakeTransferEngine", SimpleNamespace)
    monkeypatch.setattr(shared, "_mooncake_transfer_engine", None)
    monkeypatch.setattr(os, "environ", os.environ | {mount.SETTING: "kvfabric"})
    mount.mount()
    HookRegistry.apply_hooks()
    yield
    mount._engine.cache_clear()


def start(**arguments):
    """Return the engine of prefill-decode, and the one that other features get."""
    arguments = {"device": "cpu", "disaggregation_mode": "prefill"} | arguments
    with get_context().override_server_args(**arguments):
        shared.maybe_init_shared_mooncake_transfer_engine(gpu_id=0)
        manager = SimpleNamespace()
        pkgutil.resolve_name(TARGETS[-1])(manager)
        return manager.engine, shared.get_mooncake_transfer_engine()


def test_mooncake_s_engine_starts_only_for_a_feature_that_borrows_it(mounted):
    ours, borrowed = start()
    assert isinstance(ours, KVFabricTransferEngine) and borrowed is None
    again, borrowed = start(language_only=True, encoder_transfer_backend="mooncake")
    assert again is ours and borrowed.hostname == "127.0.0.1"
    assert os.environ[mount.SETTING] == "kvfabric"


@pytest.mark.parametrize("missing", TARGETS[1:])
def test_a_hook_that_sglang_could_not_apply_stops_the_start(mounted, missing):
    HookRegistry._patched.remove(missing)
    with pytest.raises(UsageError, match=f"cannot be mounted.*{missing}"):
        start()


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ({"disaggregation_transfer_backend": "nixl"}, {}, "cannot serve .* nixl"),
        ({"enable_elastic_expert_backup": True}, {}, "--enable-elastic-expert-backup"),
        ({"device": "xpu"}, {}, "NVIDIA's GPUs"),
        ({}, {"KVFABRIC_TRANSPORT": "pigeon"}, "pigeon"),
        ({}, {"KVFABRIC_TRANSFER_TIMEOUT": "soon"}, "transfer_timeout"),
        ({}, {"KVFABRIC_HOST": "192.0.2.1"}, "needs a cluster secret"),
    ],
)
def test_a_wrong_setting_stops_the_start(mounted, arguments, variables, cause):
    os.environ.update(variables)
    with pytest.raises(UsageError, match=cause):
        start(**arguments)


def test_the_nics_that_sglang_names_are_the_ones_used(mounted):
    engine = KVFabricTransferEngine("127.0.0.1", 1, '{"0": "mlx5_0", "1": "mlx5_1, mlx5_2"}')
    assert engine.get_ib_device() == "mlx5_1, mlx5_2"
    assert os.environ["UCX_NET_DEVICES"] == "mlx5_1,mlx5_2"


def through_sglang_s_interface(side):
    """From here on, the side registers and writes by the six methods."""
    engine = KVFabricTransferEngine("127.0.0.1", 0)
    engine.batch_register(side.starts(), [SIZE] * len(side.pools))

    def write(*call):
        assert engine.batch_transfer_sync(*call) == 0

    side.engine, side.write, side.sglang = engine._engine, write, engine


def call(side, name, *arguments):
    return getattr(side.sglang, name)(*arguments)


def test_the_six_methods_with_kv_on_a_gpu():
    pools = ("emulated", "emulated", "private")
    with FarSide(pools, seed=1) as writer, FarSide(pools) as reader:
        for side in writer, reader:
            side.run(through_sglang_s_interface)
        peer, ask = reader.run(call, "get_session_id"), partial(writer.run, call)
        reader.address = lambda: peer
        for each in sglang_calls(len(pools)).values():
            write_and_check(writer, reader, *each)
        assert ("received", "cuda-ipc") in reader.totals()
        first, page = writer.starts()[0], call_for(writer, reader, [0], [0], 4096)
        ask("deregister", first)
        assert ask("batch_transfer_sync", *page) == ask("batch_deregister", [first]) == -1
        with pytest.raises(RuntimeError, match="could not register"):
            ask("register", 4096, 8)
        ask("register", first, SIZE)
        assert ask("transfer_sync", peer, *np.ravel(page[1:]).tolist()) == 0
        assert ask("send_probe", peer) == 0
        reader.kill()
        assert ask("send_probe", peer) == ask("batch_transfer_sync", *page) == -1
