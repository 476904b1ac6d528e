"""Pipeline stages, data-parallel ranks, sleep and start-up checks, with vLLM's real scheduler."""

import contextlib
import dataclasses
import json
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import vllm
from vllm.config import KVTransferConfig
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.structured_output import StructuredOutputManager

from kvfabric.base.errors import UsageError
from kvfabric.cache import ranks as cache_ranks
from kvfabric.engines.vllm.server import deployment
from tests.engines.vllm.hybrid import HybridEngine
from tests.engines.vllm.stepped import SteppedEngine, as_on_a_gpu, run
from tests.engines.vllm.test_scheduler import fetching, finish, prefilled, prompt_of, streamed


@pytest.fixture
def start(model):
    with contextlib.ExitStack() as stack:

        def start(role, *arguments, kind=SteppedEngine, **options):
            return stack.enter_context(contextlib.closing(kind(model, role, *arguments, **options)))

        yield start


def stored(engine, prompt):
    request = engine.add(prompt)
    run([engine], lambda: request.is_finished() and not engine.blocks_in_use)
    engine.worker.loop.run(engine.worker.cache.flush())


def stays_empty(engine, layer):
    until = time.monotonic() + 0.5
    run([engine], lambda: time.monotonic() > until)
    return not engine.caches[0][f"model.layers.{layer}.self_attn.attn"].any()


# ---- pipeline stages ----


@pytest.mark.parametrize("seed", range(8))
def test_stages_and_ranks_may_differ_between_the_pools(start, seed):
    rng = random.Random(seed)
    splits = rng.sample([(4,), (2, 2), (1, 3), (3, 1), (1, 2, 1)], 2)
    engines = [
        start(role, stages=stages, ranks=rng.choice([1, 2]), block=rng.choice([16, 32]))
        for role, stages in zip(("kv_producer", "kv_consumer"), splits, strict=True)
    ]
    prompt = prompt_of(rng.choice([17, 96, 200]), seed)
    if seed % 2:
        request = streamed(*engines, prompt)[1]
    else:
        request = engines[1].add(prompt, 4, prefilled(engines[0], prompt))
    finish(engines, request, prompt, computed=1)


@pytest.mark.parametrize("window", [None, 17])
def test_any_split_of_the_layers_shares_the_tiers_and_prefixes(start, tmp_path, window):
    tiers, prompt = {"disk_cache": str(tmp_path), "chunk_tokens": 32}, prompt_of(100)
    stored(writer := start("kv_both", stages=(2, 2), ranks=2, window=window, **tiers), prompt)
    reader = start("kv_both", window=window, **tiers)
    finish([reader], reader.add(prompt, 4), prompt, computed=4)
    peer = start("kv_both", window=window)
    finish([writer, peer], peer.add(prompt, 4, fetching(writer, prompt)), prompt, computed=4)


def test_a_stage_without_a_layer_of_each_group_is_refused(start):
    with pytest.raises(UsageError, match="a layer of each KV cache group in each pipeline stage"):
        start("kv_both", stages=(1, 3), window=17)


# ---- the order of writes ----


@pytest.mark.parametrize("source", ["tier", "peer"])
def test_a_producers_load_waits_for_the_steps_in_flight(start, source):
    tiers = {"host_cache": "1MiB", "chunk_tokens": 32} if source == "tier" else {}
    producer, peer = start("kv_producer", overlap=True, **tiers), start("kv_both")
    stored(producer if tiers else peer, prompt := prompt_of(100))
    assert producer.scheduler.reset_prefix_cache()
    for layer in producer.caches[0].values():
        layer.zero_()
    event = threading.Event()
    producer.halves[0]._worker_side._record_event = lambda: event
    request = producer.add(prompt, 4, None if tiers else fetching(peer, prompt))
    assert stays_empty(producer, 0)
    event.set()
    run([peer, producer], request.is_finished)
    assert producer.computed[request.request_id] < 10


@pytest.mark.parametrize("streams", [False, True])
def test_a_drafters_layer_is_announced_only_once_it_has_run(start, model, tmp_path, streams):
    prefiller, decoder = (
        start(role, "ffff", kind=HybridEngine, drafter=model)
        for role in ("kv_producer", "kv_consumer")
    )
    prompt, prefiller.is_drafter_stuck = prompt_of(40), True
    if streams:
        request = streamed(prefiller, decoder, prompt)[1]
    else:
        request = decoder.add(prompt, 4, prefilled(prefiller, prompt))
    for _ in range(3):
        prefiller.step()
    assert stays_empty(decoder, 3) and not request.is_finished()
    prefiller.is_drafter_stuck = False
    run([prefiller, decoder], request.is_finished)
    assert decoder.computed[request.request_id] < 10


# ---- sleep ----


def core_of(engine):
    """As on a GPU, sleep loses the KV cache's content, and the ranks register it anew."""

    def sleep(level):
        for half in engine.halves:
            half.unregister_kv_caches()
        for layer in (layer for cache in engine.caches for layer in cache.values()):
            layer.zero_()

    def wake_up(tags):
        with as_on_a_gpu():
            for half in engine.halves:
                half.restore_kv_caches()

    core = EngineCore.__new__(EngineCore)
    core.scheduler, core.batch_queue, core.mm_receiver_cache = engine.scheduler, None, None
    core.model_executor = mock.Mock(sleep=sleep, wake_up=wake_up, is_sleeping=False)
    core._checkpoint_state = vllm.v1.engine.core.CheckpointState.RUNNING
    core._kv_cache_reclaimable, core.vllm_config = False, engine.config
    core.step_fn, core.check_for_draft_tokens = lambda: (engine.step(), False), False
    core._set_kv_connector_handshake_metadata = engine.shake_hands
    return core


@pytest.mark.parametrize("reset_connector", [False, True])
def test_after_a_sleep_handoffs_and_tiers_work_again(start, reset_connector):
    tiers = {"host_cache": "1MiB", "chunk_tokens": 32}
    prefiller = start("kv_producer", ranks=2, **tiers)
    engines = prefiller, start("kv_consumer")
    first, second = prompt_of(100), prompt_of(100, 1)
    finish(engines, streamed(*engines, first)[1], first, computed=1)
    prefiller.worker.loop.run(prefiller.worker.cache.flush())
    for engine in engines:
        core = core_of(engine)
        core.sleep(reset_connector=reset_connector)
        assert core.wake_up()
    finish(engines, streamed(*engines, second)[1], second, computed=1)
    request = prefiller.add(first, 4)
    finish([prefiller], request, first, computed=100 if reset_connector else 4)


def test_the_ranks_have_the_slab_before_the_engine_is_ready_and_before_it_is_awake(start):
    with mock.patch.object(cache_ranks, "SlabCopier", wraps=cache_ranks.SlabCopier) as copiers:
        core = core_of(start("kv_producer", ranks=2, host_cache="1MiB", chunk_tokens=32))
        assert copiers.call_count == 2
        core.sleep()
        assert core.wake_up()
        assert copiers.call_count == 4


def test_memory_that_a_weight_update_has_borrowed_is_served_after_the_pause(start):
    prefiller = start("kv_producer", host_cache="1MiB", chunk_tokens=32)
    engines = prefiller, start("kv_consumer")
    prompt = prompt_of(100)
    finish(engines, streamed(*engines, prompt)[1], prompt, computed=1)
    prefiller.worker.loop.run(prefiller.worker.cache.flush())
    for engine in engines:
        run(engines, lambda engine=engine: not engine.blocks_in_use)
        assert engine.scheduler.reset_prefix_cache()
        core = core_of(engine)
        core.model_executor.sleep(1)
        core.model_executor.wake_up(None)
        core.resume_scheduler()
    theirs, ours = streamed(*engines, prompt, job="again")
    finish(engines, ours, prompt, computed=1)
    assert prefiller.computed[theirs.request_id] == 4


def is_out_of_service(engine):
    async def look():
        return engine.side.adapter.server._is_asleep

    return engine.worker.loop.run(look())


@pytest.mark.parametrize(
    ("pause", "leaves"),
    [
        (lambda core: core.sleep(1), True),
        (lambda core: core.sleep(0), False),
        (lambda core: core.pause_scheduler("keep"), False),
        (lambda core: (core.sleep(0), core.release_kv_cache_memory()), True),
        (lambda core: core.reset_prefix_cache(reset_running_requests=True), False),
    ],
    ids=["sleep", "level 0", "pause that keeps requests", "release", "forced reset"],
)
def test_a_worker_leaves_the_router_for_a_sleep_and_stays_through_a_pause(start, pause, leaves):
    core = core_of(engine := start("kv_both"))
    pause(core)
    assert is_out_of_service(engine) is leaves
    assert core.wake_up()
    assert not is_out_of_service(engine)


def test_a_worker_that_waits_for_its_requests_before_a_sleep_leaves_at_once(start):
    engine = start("kv_both")
    engine.add(prompt_of(10), 100)
    engine.step()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert is_out_of_service(engine)


# ---- settings and checks ----


@pytest.mark.parametrize(
    ("balancing", "header"), [(None, 3), ("hybrid_lb", 1), ("external_lb", None)]
)
def test_a_data_parallel_rank_has_its_own_id_and_header(start, balancing, header):
    config = start("kv_both").config
    assert deployment.rank_in_server(config) is None
    config.kv_transfer_config.engine_id += "_dp3"
    parallel = config.parallel_config
    parallel.data_parallel_index, parallel.data_parallel_rank_local = 3, 1
    if balancing:
        setattr(parallel, f"data_parallel_{balancing}", True)
    assert deployment.settings_for(config, is_scheduler=True).id == "kv_both-dp3"
    assert deployment.rank_in_server(config) == header


def test_every_setting_that_nixl_connector_reads_is_accepted(start):
    folder = Path(vllm.__file__).parent / "distributed/kv_transfer/kv_connector/v1/nixl"
    source = "".join(file.read_text() for file in folder.glob("*.py"))
    names = set(re.findall(r'extra_config(?:\.get)?\(\s*"(\w+)"', source))
    assert len(names) > 8
    start("kv_both", **dict.fromkeys([*names, "http_port", "proxy_ip", "proxy_port"], 1))


@pytest.mark.parametrize("recompute", [False, True])
def test_the_schedulers_own_failure_policy_follows_recompute(start, recompute):
    engine = start("kv_consumer", recompute=recompute)
    assert engine.scheduler.recompute_kv_load_failures is recompute


@pytest.mark.parametrize(
    ("ours", "theirs", "recomputes"),
    [(True, "fail", True), (False, "fail", False), (False, "recompute", True)],
)
def test_recompute_sets_the_policy_under_multi_connector_too(start, ours, theirs, recomputes):
    engine = start("kv_both")
    inner = {"kv_connector": "KVFabricConnector", "kv_role": "kv_both"}
    inner["kv_connector_extra_config"] = {"recompute": ours}
    engine.config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_load_failure_policy=theirs,
        kv_connector_extra_config={"connectors": [inner]},
    )
    grammars = StructuredOutputManager(engine.config)
    scheduler = Scheduler(engine.config, engine.cache_config, grammars, 16, 16)
    assert scheduler.recompute_kv_load_failures is recomputes
    assert scheduler.connector._connectors[0]._configs[2].recompute is recomputes


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ("serve m --port 1", "from the variable"),
        ("serve m --api-key one two --api-server-count 2", "one"),
        ("serve m --api_key=one", "one"),
        ("serve m --config {file}", "from the file"),
        ("serve m --config {file} --api-key one", "one"),
        ("train --config {file}", "from the variable"),
    ],
)
def test_the_servers_api_key_is_found(monkeypatch, tmp_path, arguments, key):
    (file := tmp_path / "a.yaml").write_text("port: 1\napi-key: from the file\n")
    monkeypatch.setenv("VLLM_API_KEY", "from the variable")
    monkeypatch.setattr(sys, "argv", ["vllm", *arguments.format(file=file).split()])
    assert deployment.server_arguments().api_key[0] == key


def test_what_cannot_work_across_hosts_is_refused(start, monkeypatch):
    engine = start("kv_both", host_cache="1MiB")
    config, _, settings = engine.scheduler.connector._configs
    ranks = [engine.halves[0].get_handshake_metadata()]
    with pytest.raises(UsageError, match="cannot listen on loopback"):
        deployment.check_deployment(config, settings, ranks, "elsewhere")
    monkeypatch.setenv("KVFABRIC_INSECURE", "1")  # Nothing listens at these addresses.
    ranks[0].pulse, settings = "192.0.2.2:1", dataclasses.replace(settings, host="192.0.2.1")
    deployment.check_deployment(config, settings, ranks, "elsewhere")
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "--headless"])
    with pytest.raises(UsageError, match="Set KVFabricConnector's `url`"):
        deployment.check_deployment(config, dataclasses.replace(settings, url=None), ranks, "")


def test_an_old_release_of_vllm_is_refused_before_any_of_it_is_imported(tmp_path):
    (folder := tmp_path / "vllm-0.33.1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: vllm\nVersion: 0.33.1\n")
    code = f"import sys; sys.path.insert(0, {json.dumps(str(tmp_path))})\n"
    code += "sys.modules['vllm'] = None; import kvfabric.engines.vllm.connector"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search(
        r"vLLM 0\.33\.1 is too old for KVFabricConnector. Install vLLM 0\.34 to", error
    )
