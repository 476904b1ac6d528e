"""The scope of an engine's KV once its weights have been updated. Each engine supplies the hooks.

Nothing is deleted when weights change. The scope moves on, and what was stored under the old one is
no longer found here, while it stays right for the workers that still have the old weights.
"""

import json
from typing import NamedTuple

import msgspec

from kvfabric.kv.identity.weights import is_private, private_revision
from kvfabric.kv.keys import Scope


class _Update(NamedTuple):
    private: str
    """The beginning of a revision that no other process has."""
    version: str | None


class WeightUpdates:
    """Follows one process's weights. Its scheduler's thread changes it, and any thread reads it.

    New weights are private to the process, until the engine gives them a `weight_version` that it
    has not had before. Runs reuse their versions, so sharing needs the user's name for the run too.
    """

    def __init__(self) -> None:
        self._latest: _Update | None = None
        self._old_versions: set[str | None] = set()

    @property
    def version(self) -> str | None:
        """The version that names the updated weights, if one does."""
        return self._latest.version if self._latest else None

    def is_new(self, version: str) -> bool:
        """Tell whether no earlier weights have had that version."""
        return version not in self._old_versions

    def on_change(self, old_version: str | None = None) -> None:
        """Record that the weights may be about to change. Their version never names any again."""
        self._old_versions |= {self.version, old_version}
        self._latest = _Update(private_revision(), None)

    def on_version(self, version: str) -> None:
        """Record that the weights are now of this version. An old one leaves them private."""
        self._old_versions.add(self.version)
        self._latest = _Update(private_revision(), version if self.is_new(version) else None)

    def scope(self, first: Scope, named: str | None) -> Scope:
        """Return the present scope, given that at the start and the setting `weights_revision`."""
        latest = self._latest
        if latest is None:
            return first
        revision = latest.private + first.revision
        if named and latest.version is not None and not is_private(first.revision):
            revision = json.dumps([first.revision, latest.version])
        return msgspec.structs.replace(first, revision=revision)
