"""What an engine and a cache in another process ask of each other.

A host's cache outlives its engines' upgrades, so a message may only gain fields that have a
default. Tokens are packed, as they are for hashing. An engine numbers its searches and its saves.
"""

import msgspec

from kvfabric.cache.copier import FarSlab
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import PrefillCost, Reach
from kvfabric.cache.manage.pool import PoolFacts
from kvfabric.cache.save import Ending
from kvfabric.cache.store.retention import Wish
from kvfabric.control.ranks import Part
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Manage, Prompt, TierUse
from kvfabric.kv.keys import Key, Scope


class _Tagged(msgspec.Struct, frozen=True, tag=True):
    pass


# ---- meeting ----


class Engine(msgspec.Struct, frozen=True):
    """An engine introduces itself with this. One that only looks at the service sends nothing."""

    id: str
    role: str
    form: Form
    pool: PoolFacts


class Settings(msgspec.Struct, frozen=True):
    """An engine compares these of a service's settings with its own."""

    places: dict[str, bytes]
    """Has a digest of where each shared tier is."""
    tenant_quota: float
    is_on_loopback: bool
    encrypts: bool
    verifies: bool
    control_secret: bytes
    """A digest, or empty for none."""


class Service(msgspec.Struct, frozen=True):
    """A service describes itself with this, to any holder of the secret."""

    name: str
    """Names this life of it."""
    pid: int
    tiers: list[str]
    slab_bytes: int
    settings: Settings
    engines: list[str]
    tickets: list[Ticket]
    """Other hosts borrow by these. There is one for each layout."""
    held_bytes: int
    """The host tier's entries take this much of the slab."""
    busy_bytes: int
    """The slots that no entry lies in take this much. It is 0 when nothing is under way."""


# ---- a search and its load, by an engine of this host or of another ----


class Find(_Tagged, frozen=True):
    """Asks for what `Finder.find` does. The answer is `Finding`."""

    search: int
    layout: str
    """The `layout_id` of the entries."""
    scope: Scope
    tokens: bytes
    have: int
    prefill: PrefillCost


class Finding(msgspec.Struct, frozen=True):
    """A `Found`, for another process."""

    reaches: list[Reach]
    faults: list[str]
    is_declined: bool
    shared_tokens: int
    slab: FarSlab | None = None


class NextPart(_Tagged, frozen=True):
    """Gives the last part's slots back, and asks for the next. The answer is `More` or `Whole`."""

    search: int
    start: int


class Whole(_Tagged, frozen=True):
    """Says that a load has ended, and that no slot was taken from it."""

    reaches: list[Reach]
    faults: list[str]


class More(_Tagged, frozen=True):
    """Carries a load's next part."""

    part: Part


class EndSearch(_Tagged, frozen=True):
    """Frees all that a search or its load holds."""

    search: int


class Stale(_Tagged, frozen=True):
    """Tells an engine that a search would now find something else."""

    search: int


# ---- saving ----


class Extend(_Tagged, frozen=True):
    """Adds a request's tokens from `start` on. The answer is its `Saving.stored_tokens`."""

    saving: int
    scope: Scope
    start: int
    tokens: bytes


class Save(_Tagged, frozen=True):
    """Asks for what `Saver.save_more` does. It is answered when no `CopyOut` is left."""

    saving: int
    save: int
    start: int
    stop: int
    checkpoints: list[int]
    ending: Ending | None


class CopyOut(_Tagged, frozen=True):
    """Has the engine fill a part's slots. Once it has answered, however, it writes no more."""

    save: int
    part: Part


class EndSaving(_Tagged, frozen=True):
    """Says that a request has no more saves."""

    saving: int


class ReleaseSessions(_Tagged, frozen=True):
    """Asks for what `Saver.release` does."""

    scope: Scope
    wishes: list[Wish]


class Flush(_Tagged, frozen=True):
    """Is answered when the engine's saves have been written."""


# ---- what an engine reports to its routers ----


class Status(_Tagged, frozen=True):
    """Tells an engine how its tiers stand, whenever that has changed."""

    tiers: dict[str, TierUse]
    rates: dict[str, float]
    ticket: Ticket | None


class Hints(_Tagged, frozen=True):
    """Tells an engine which prefixes a tier has gained and lost, as packed 64-bit hints."""

    tier: str
    added: bytes
    removed: bytes


class GetLabels(_Tagged, frozen=True):
    """Asks for what `Cache.labels` does."""

    tier: str
    hints: bytes


# ---- the controller. The service keeps an engine's pins, and so calls on its pool ----


class Act(_Tagged, frozen=True):
    """Asks for what `CacheAdmin.handle` does."""

    job: Manage


class KeepPins(_Tagged, frozen=True):
    """Says that the engine can run prompts, so that its pins may be restored."""


class NewPoolFacts(_Tagged, frozen=True):
    """Says that the engine has new weights."""

    facts: PoolFacts


class ActOnPool(_Tagged, frozen=True):
    """Asks for what `ManagedPool.act` does."""

    job: Manage
    pinned: list[Key]


class CountInPool(_Tagged, frozen=True):
    """Asks for what `ManagedPool.held` does."""

    keys: list[Key]


class Warm(_Tagged, frozen=True):
    """Asks for what `ManagedPool.warm` does."""

    prompt: Prompt
    fetch: Ticket | None
    hold: str | None


class ReleaseHold(_Tagged, frozen=True):
    """Asks for what `ManagedPool.release` does."""

    hold: str


Request = (
    Find | NextPart | EndSearch | Stale
    | Extend | Save | CopyOut | EndSaving | ReleaseSessions | Flush
    | Status | Hints | GetLabels
    | Act | KeepPins | NewPoolFacts | ActOnPool | CountInPool | Warm | ReleaseHold
)  # fmt: skip
