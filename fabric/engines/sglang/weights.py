"""Noticing that SGLang's weights change, of which it tells a storage backend nothing."""

from enum import Enum, auto
from typing import Any

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.runtime_context import get_parallel, get_serving, is_control_broadcast_local

from kvfabric.kv.identity.updates import WeightUpdates


class _Session(Enum):
    """Where SGLang stands between `begin_weight_update` and `end_weight_update`."""

    CLOSED = auto()
    OPEN = auto()
    FAILED = auto()
    """It is open, and a part of the weights may be missing."""


class WeightHooks(WeightUpdates):
    """SGLang's calls that bear on its weights. `plugin.py` says where each is hooked."""

    def __init__(self) -> None:
        super().__init__()
        self._has_old_kv = False
        self._session = _Session.CLOSED

    def on_update(self, *_: Any, **__: Any) -> None:
        """The weights are about to change, so their present version can never name them again."""
        self._has_old_kv = True
        self.on_change(get_serving().weight_version)

    def on_begin(self, *_: Any, **__: Any) -> None:
        """Take all the updates of a session as one."""
        if self._session is _Session.CLOSED:
            self._session = _Session.OPEN
        self.on_update()

    def on_part(self, outcome: Any, *_: Any, **__: Any) -> None:
        """Remember an update that has failed within a session."""
        if not outcome.success and self._session is _Session.OPEN:
            self._session = _Session.FAILED

    def on_end(self, outcome: Any, *_: Any, **__: Any) -> None:
        """After a failure, the weights are not those that other servers have under this version."""
        self.on_part(outcome)
        if self._session is _Session.FAILED:
            self.on_update()
        self._session = _Session.CLOSED
        self.on_outcome()

    def on_outcome(self, *_: Any, **__: Any) -> None:
        """A rank's KV depends on the others' weights, so the update must have worked on them all.

        Every rank runs this in the same step. One that has failed is left with a used version.
        """
        is_new = self.is_new(get_serving().weight_version)
        are_new = control_request_all_gather_object(is_new)
        # Pipeline stages, and shards with a broadcast of their own, cannot be asked in this step.
        are_all_asked = get_parallel().pp_size == 1 and not is_control_broadcast_local()
        if is_new and not (are_all_asked and all(are_new)):
            self.on_update()

    def on_new_version(self, scheduler: Any, new_version: str | None) -> None:
        """A new version is all that SGLang hears of weights that were changed from outside."""
        if new_version not in (None, get_serving().weight_version):
            self.on_update()

    def on_resume(self, updater: Any, request: Any) -> None:
        """Weights that SGLang has given up come back as garbage, until they are updated."""
        if "weights" in updater.offload_tags and "weights" in (request.tags or ["weights"]):
            self.on_update()

    def on_check(self, updater: Any, request: Any) -> None:
        """One of SGLang's checks fills the weights with random values."""
        if request.action == "reset_tensors":
            self.on_update()

    def on_flush(self, has_flushed: bool, *_: Any, **__: Any) -> None:
        """Until a flush, SGLang may still give us pages that the old weights have computed."""
        if not has_flushed or not self._has_old_kv:
            return
        self._has_old_kv = self._session is not _Session.CLOSED
        if self._has_old_kv:
            self.on_change()
        else:
            self.on_version(get_serving().weight_version)


WEIGHTS = WeightHooks()
