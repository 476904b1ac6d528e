"""What happens at start with a vLLM that is newer, older, changed, or not using the connector."""

import ast
import contextlib
import functools
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore, EngineCoreActor, EngineCoreProc
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm import connector
from kvfabric.engines.vllm.patches import install, versions
from tests.engines.vllm.stepped import SteppedEngine
from tests.engines.vllm.test_scheduler import finish, prefilled, prompt_of

CLASSES = AsyncLLM, EngineCore, EngineCoreProc, Scheduler, StructuredOutputManager
OURS = Path(connector.__file__).parent


def wraps():
    return {
        (owner, name): method
        for owner in CLASSES
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and method.__globals__["__name__"].startswith("kvfabric")
    }


@pytest.fixture
def future(monkeypatch):
    """vLLM has a number from the future, and nothing has checked or wrapped it yet."""
    if not versions.has_release(versions.NEWEST):
        pytest.skip("a later release would descend from the newest")
    for (owner, name), method in wraps().items():
        monkeypatch.setattr(owner, name, method.__wrapped__)
    monkeypatch.setattr(install, "install", functools.cache(install.install.__wrapped__))
    pose_as(monkeypatch, "0.99.0")
    return monkeypatch


def pose_as(monkeypatch, number):
    for module in (install, versions):
        monkeypatch.setattr(module, "version", lambda _: number)
    monkeypatch.setattr(versions, "_installed", versions._installed.__wrapped__)


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(install.log, "warning", lambda text, *values: lines.append(text % values))
    return lines


@contextlib.contextmanager
def after_a_handoff(model):
    install.install()
    with (
        contextlib.closing(SteppedEngine(model, "kv_producer")) as prefiller,
        contextlib.closing(SteppedEngine(model, "kv_consumer")) as decoder,
    ):
        request = decoder.add(prompt := prompt_of(100), 4, prefilled(prefiller, prompt))
        finish([prefiller, decoder], request, prompt, computed=1)
        yield decoder


def listed_prefixes(engine):
    async def count():
        return len(engine.worker.catalog.labels)

    return engine.worker.loop.run(count())


def test_a_tested_release_fits_every_patch(model, warnings):
    with after_a_handoff(model):
        assert not warnings


def test_a_newer_release_that_fits_runs_and_is_called_untested(model, future, warnings):
    with after_a_handoff(model) as decoder:
        assert listed_prefixes(decoder)
    (line,) = set(warnings)
    assert line.startswith("vLLM 0.99.0 is untested")


@pytest.mark.parametrize(
    ("number", "is_tested"),
    [("0.34.0", True), ("0.36.2+cu129", True), ("0.37.0rc1", False), ("1.0", False),
     ("0.1.dev1+gabcdef0", False)],
)  # fmt: skip
def test_no_number_from_the_oldest_on_is_refused(monkeypatch, number, is_tested):
    pose_as(monkeypatch, number)
    versions.check_version()
    assert versions.is_tested() is is_tested


def test_a_wrapped_method_may_gain_an_optional_parameter(model, future):
    future.setattr(EngineCore, "set_weight_version", lambda self, weight_version, why=None: why)
    with after_a_handoff(model) as decoder:
        core, scope = EngineCore.__new__(EngineCore), decoder.side.weights.scope
        core.scheduler = decoder.scheduler
        assert core.set_weight_version("2", why="training") == "training"
        assert decoder.side.weights.scope != scope


def test_a_rank_that_is_a_ray_actor_hears_of_new_weights_too(model, future):
    import ray

    # Ray makes the actor's class before vLLM loads the connector in its process.
    actor = ray.remote(EngineCoreActor).__ray_metadata__.modified_class
    with after_a_handoff(model) as decoder:
        core, scope = actor.__new__(actor), decoder.side.weights.scope
        core.scheduler = decoder.scheduler
        core.set_weight_version("2")
        assert decoder.side.weights.scope != scope


async def _now_async(self, lora_id): ...


@pytest.mark.parametrize(
    ("owner", "name", "changed", "guard", "cause"),
    [
        (EngineCore, "collective_rpc", lambda self, group, method: 0, "weight updates",
         "takes (group, method), and not (method)"),
        (EngineCore, "add_lora", lambda self, lora_request, slot: 0, "weight updates",
         "takes (lora_request, slot), and not (lora_request)"),
        (EngineCore, "remove_lora", _now_async, "weight updates", "is now async"),
        (EngineCore, "_set_kv_connector_handshake_metadata", None, "new memory", "is gone"),
        (BlockPool, "free_blocks", lambda self, ordered_blocks: 0, "interface",
         "takes (ordered_blocks), and not (ordered_blocks, evict_first=)"),
        (KVConnectorBase_V1, "reset_cache", lambda self, tiers=(): 0, "interface",
         "takes (tiers=), and not ()"),
    ],
)  # fmt: skip
def test_a_guard_that_does_not_fit_stops_the_start(future, owner, name, changed, guard, cause):
    future.setattr(owner, name, changed)
    with pytest.raises(UsageError, match=f"vLLM 0.99.0. Its guard '{guard}' does not") as error:
        install.install()
    assert f"{owner.__name__}.{name} {cause}." in str(error.value)
    assert not wraps()


def test_a_field_that_only_instances_have_is_missed_too(future):
    code = Request.__init__.__code__
    names = tuple(name.replace("num_in_flight_tokens", "renamed") for name in code.co_names)
    future.setattr(Request.__init__, "__code__", code.replace(co_names=names))
    with pytest.raises(UsageError, match=r"Request\.num_in_flight_tokens is gone"):
        install.install()


async def _with_priority(self, request, prompt, parent_req, index, queue, priority=0): ...


@pytest.mark.parametrize(
    ("owner", "name", "changed", "convenience", "unwrapped"),
    [
        (AsyncLLM, "_add_request", _with_priority, "continuation", {"grammar_bitmask"}),
        (EngineCoreProc, "_handle_shutdown", lambda self, signal: 0, "draining", set()),
        (Scheduler, "set_pause_state", lambda self, state: 0, "pauses", set()),
        (Scheduler, "reset_prefix_cache", lambda self, force=False: 0, "forced resets", set()),
        (BlockPool, "take_events", lambda self, most=None: [], "prefix listing", set()),
    ],
)
def test_a_convenience_that_does_not_fit_is_switched_off_by_name(
    model, future, warnings, owner, name, changed, convenience, unwrapped
):
    future.setattr(owner, name, changed)
    with after_a_handoff(model) as decoder:
        assert bool(listed_prefixes(decoder)) is (convenience != "prefix listing")
    (line,) = {line for line in warnings if "untested" not in line}
    assert line.startswith(f"'{convenience}' is switched off")
    assert f"{owner.__name__}.{name} takes" in line
    wrapped = {name for _, name in wraps()}
    assert "collective_rpc" in wrapped and not wrapped & {name, *unwrapped}


def test_every_name_that_the_connector_imports_from_vllm_is_checked():
    checked = set()
    for needs in (needs for patch in install.PATCHES for needs in patch.needs):
        module, _, name = needs.owner.partition(":")
        calls = [call.removeprefix("async ").partition("(")[0] for call in needs.calls]
        checked |= {f"{module}.{each}" for each in ([name] if name else [*needs.names, *calls])}
        checked.add(module)
    imported = {
        f"{node.module}.{alias.name}"
        for file in OURS.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    assert imported and not imported - checked, "list them in patches/interface.py"


def test_the_manual_lists_every_wrap_and_patch():
    manual = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    for name in [patch.name for patch in install.PATCHES] + [name for _, name in wraps()]:
        assert re.search(rf"^\|.*[`.]{name}`", manual, re.MULTILINE), name


_CONFIGURE = """
import json, sys
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.v1.engine.async_llm import AsyncLLM

for inner in (None, "ExampleConnector", "KVFabricConnector"):
    transfer = inner and KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": [{"kv_connector": inner, "kv_role": "kv_both"}]},
    )
    EngineArgs(sys.argv[1], enforce_eager=True, kv_transfer_config=transfer).create_engine_config()
    ours = sorted(name for name in sys.modules if name.startswith("kvfabric"))
    print("found", json.dumps([ours, hasattr(AsyncLLM._add_request, "__wrapped__")]))
"""


def test_nothing_is_loaded_or_wrapped_until_a_configuration_names_the_connector(model):
    done = subprocess.run([sys.executable, "-c", _CONFIGURE, model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, other, ours = map(json.loads, re.findall(r"found (\[\[.*)", done.stdout))
    assert plain == other == [["kvfabric", "kvfabric.engines", "kvfabric.engines.vllm"], False]
    assert ours[1]
