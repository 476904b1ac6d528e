"""Which updates share a scope. SGLang's own updater runs under our hooks, on a mock of a model."""

from functools import partial
from unittest.mock import MagicMock, Mock

import pytest
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.runtime_context import get_context

from kvfabric.engines.sglang import weights
from kvfabric.engines.sglang.weights import WEIGHTS
from kvfabric.kv.identity.weights import is_private
from kvfabric.kv.keys import Scope

FIRST = Scope(model="model", revision="first", dtype="bfloat16")


class Server:
    def __init__(self):
        self.scheduler, self.model = MagicMock(), Mock()
        self.others_work, self.parallel = [], Mock(pp_size=1)
        self.model.load_rejection.return_value = self.model.end_weight_update.return_value = None
        self.scheduler.record_weight_version_change = partial(
            Scheduler.record_weight_version_change, self.scheduler
        )
        worker = Mock()
        runner = Mock(weight_updater=self.model, **{"check_weights.return_value": None})
        worker.weight_update_runners.return_value = [("target", runner)]
        self.updater = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=worker,
            draft_worker=None,
            memory_saver_adapter=Mock(),
            flush_cache=self.flush,
            is_fully_idle=Mock(),
            scheduler=self.scheduler,
        )

    def flush(self, empty_cache=False):
        return Scheduler.flush_cache(self.scheduler, empty_cache=False)

    def from_disk(self, version=None, works=True, is_idle=True):
        self.model.update_weights_from_disk.return_value = works, ""
        self.scheduler.is_fully_idle.return_value = is_idle
        request = io_struct.UpdateWeightFromDiskReqInput(model_path="new", weight_version=version)
        assert self.updater.update_weights_from_disk(request).success == (works and is_idle)
        self.scheduler.is_fully_idle.return_value = True

    def session(self, version=None, parts=(True, True)):
        assert self.updater.begin_weight_update(Mock(selector="all")).success
        for works in parts:
            self.model.load_weights_from_distributed.return_value = works, ""
            request = Mock(selector="all", weight_version=version, flush_cache=True)
            assert self.updater.update_weights_from_distributed(request).success == works
        self.updater.end_weight_update(Mock())


@pytest.fixture
def server(hooks, monkeypatch):
    monkeypatch.setattr(weight_updater, "get_parallel", Mock())
    monkeypatch.setattr(weight_updater, "control_request_barrier", Mock())
    monkeypatch.setattr(weight_updater, "control_request_all_gather_object", lambda own: [own])
    monkeypatch.setattr(weights, "get_parallel", lambda: server.parallel)
    monkeypatch.setattr(weights, "is_control_broadcast_local", lambda: False)
    gather = "control_request_all_gather_object"
    monkeypatch.setattr(weights, gather, lambda own: [own, *server.others_work])
    with get_context().override_server_args():
        yield (server := Server())
    WEIGHTS.__init__()


def is_shared(named="run"):
    return not is_private(WEIGHTS.scope(FIRST, named).revision)


def test_a_new_version_is_shared_under_the_user_s_name(server):
    server.from_disk("1")
    first = WEIGHTS.scope(FIRST, "run")
    assert is_shared()
    assert not is_shared(named=None)
    server.from_disk("2")
    assert is_shared()
    assert FIRST != first != WEIGHTS.scope(FIRST, "run")
    server.from_disk("1")
    assert not is_shared()


@pytest.mark.parametrize("how", ["from_disk", "session"])
def test_an_update_is_shared_only_after_a_later_flush(server, how):
    server.session("1") if how == "session" else server.from_disk("1", is_idle=False)
    assert not is_shared()
    server.flush()
    assert is_shared()


@pytest.mark.parametrize("how", ["from_disk", "session"])
@pytest.mark.parametrize("then", ["from_disk", "session", "a failure"])
def test_later_weights_never_take_a_version_that_was_not_flushed(server, how, then):
    server.session("1") if how == "session" else server.from_disk("1", is_idle=False)
    server.from_disk("2", works=False) if then == "a failure" else getattr(server, then)()
    server.flush()
    assert not is_shared()


@pytest.mark.parametrize("parts", [(True, False), (False, True)])
def test_a_session_with_a_failed_part_is_not_shared(server, parts):
    server.session("1", parts)
    server.flush()
    assert not is_shared()
    server.session("2")
    server.flush()
    assert is_shared()


@pytest.mark.parametrize("how", ["from_disk", "session"])
def test_an_update_that_fails_on_another_rank_is_not_shared(server, how):
    for version, has_failed in (("1", True), ("2", False)):
        server.others_work[:] = [not has_failed]
        getattr(server, how)(version)
        server.flush()
        assert is_shared() != has_failed


def test_a_flush_keeps_the_scope_of_an_update_without_a_version(server):
    server.from_disk()
    private = WEIGHTS.scope(FIRST, "run")
    server.flush()
    assert WEIGHTS.scope(FIRST, "run") == private


def test_a_pipeline_stage_shares_only_under_a_version_that_comes_after_the_update(server):
    server.parallel.pp_size = 2
    server.from_disk("1")
    server.flush()
    assert not is_shared()
    server.scheduler.record_weight_version_change(new_version="2")
    server.flush()
    assert is_shared()


def test_a_session_that_fails_at_its_end_is_not_shared(server):
    server.model.end_weight_update.return_value = "out of memory"
    server.session("1")
    server.flush()
    assert not is_shared()


@pytest.mark.parametrize("action", ["checksum", "reset_tensors"])
def test_only_a_check_that_resets_the_weights_ends_sharing(server, action):
    assert server.updater.check_weights(Mock(action=action, selector="all")).success
    server.flush()
    assert is_shared() == (action == "checksum")
