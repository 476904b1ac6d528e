"""The messages between a router and its workers."""

import hashlib
from array import array
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from kvfabric.control.records import Count, Receipt, Record, Tagged, Ticket
from kvfabric.kv.keys import Scope
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load

SALT_IN_XARGS = "kvfabric_cache_salt"
"""On vLLM's routes that have no `cache_salt`, the router puts it in `vllm_xargs` by this name."""

Role = Literal["prefill", "decode", "both"]


class Fetch(Record, frozen=True):
    """Says where to load a prompt's first `tokens` from. A peer that lends may hold fewer."""

    ticket: Ticket
    tokens: Count


class Adapter(Record, frozen=True):
    """A LoRA adapter."""

    name: str
    """Requests give this as their `model`."""
    content: str
    """Names its weights in keys."""


class Prompt(Record, frozen=True, omit_defaults=True):
    """A prompt's tokens, with all that decides who may share their KV."""

    tokens: list[Count]
    salt: str | None = None
    tenant: str | None = None
    lossy: bool = False
    adapter: Adapter | None = None

    def scope(self, base: Scope) -> Scope:
        """Return a model's scope, narrowed to this prompt's salt, tenant, lossiness and adapter."""
        adapter = self.adapter.content if self.adapter else base.adapter
        return msgspec.structs.replace(
            base, salt=self.salt, tenant=self.tenant, lossy=self.lossy, adapter=adapter
        )

    def folded_fields(self) -> dict[str, str | bool | None]:
        """Return the fields that `folded_salt` hashes, for an engine's connector to check."""
        return {"tenant": self.tenant, "salt": self.salt, "lossy": self.lossy}

    def folded_salt(self) -> str | None:
        """Return one salt that stands for all three, as an engine's prefix cache knows no more."""
        if not (self.tenant or self.lossy):
            return self.salt
        return hashlib.sha256(msgspec.json.encode([self.tenant, self.lossy, self.salt])).hexdigest()


class Retention(Record, frozen=True, omit_defaults=True):
    """Asks the tiers to evict a request's KV last, for a while. It is a wish, and never refused."""

    seconds: Annotated[float, msgspec.Meta(ge=0)]
    """They count from the request's end. With 0, the session's KV is released."""
    session: str | None = None
    """Under this name, and within its tenant and salt, it can be released."""


PAGE_TOKENS = 2048
"""A router and a worker compare a prompt in pages of this many tokens."""


class SeenPrompt(Record, frozen=True, omit_defaults=True):
    """Says what an engine has made of a request, as far as that is not what the router expected."""

    pages: Count
    """This many of the expected pages were right."""
    rest: bytes = b""
    """These packed tokens follow them."""
    media: tuple[str, ...] = ()
    """The `media` of the prompt's scope."""


def seen_prompt(
    expected: list[int], packed: "bytes | array[int]", media: tuple[str, ...]
) -> SeenPrompt:
    """Compare an engine's packed tokens with the xxh3 digests of the pages that were `expected`."""
    tokens = memoryview(packed).cast("B")
    size = 4 * PAGE_TOKENS
    pages = 0
    for digest in expected:
        if digest != xxhash.xxh3_64_intdigest(tokens[pages * size : (pages + 1) * size]):
            break
        pages += 1
    return SeenPrompt(pages, bytes(tokens[pages * size :]), media)


class Sampling(Record, frozen=True):
    """Tells the built-in engine how to choose tokens, and when to stop."""

    max_tokens: Count
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    ignore_eos: bool = False


# ---- router to worker ----


class Prefill(Tagged, frozen=True):
    """Has a built-in worker compute a prompt's KV, and offer it under `prefill_ticket`."""

    job: str
    prefill_ticket: Ticket
    prompt: Prompt
    prefix_ticket: Ticket | None = None
    """Names a prefix that a peer lends."""
    retention: Retention | None = None


class Lend(Tagged, frozen=True):
    """Has a worker offer what it has cached of this prompt."""

    job: str
    ticket: Ticket
    prompt: Prompt
    spare_from: Count | None = None
    """Once they have been read, the tokens from here on are the first that the pool evicts."""


class Expect(Tagged, frozen=True):
    """Tells a worker that a request of this name is on its way to its engine's HTTP server."""

    job: str
    tokens: Count
    """The engine is likely to compute this many."""
    is_prefiller: bool
    """True if the worker prefills the request for another."""
    is_passed_on: bool = False
    """Such a request does not bear the job's name, and may need no step of the engine."""
    expected: list[int] = []
    """The digest of each page of the prompt, as far as the router knows it."""


class Decode(Tagged, frozen=True):
    """Has a built-in worker generate. With a `prefill_ticket`, it first loads the prompt's KV."""

    job: str
    prefill_ticket: Ticket | None
    prompt: Prompt
    sampling: Sampling
    generated: list[Count] = []
    """The client has these tokens already, from an earlier attempt."""
    prefix_ticket: Ticket | None = None
    retention: Retention | None = None


class Manage(Tagged, frozen=True):
    """Has a worker act on its cache, for the controller. Fields that are None select everything."""

    job: str
    action: Literal[
        "lookup", "resolve", "list", "explain", "pins", "pin", "unpin",
        "compress", "copy", "drop", "clear", "retain",
    ]  # fmt: skip
    prompt: Prompt | None = None
    key: str | None = None
    tier: str | None = None
    tenant: str | None = None
    model: str | None = None
    older_than: float | None = None
    name: str | None = None
    ttl: float | None = None
    codec: Literal["none", "lossless", "int8"] | None = None
    prefix_ticket: Ticket | None = None
    all_records: bool = False
    """With this, `pins` and `unpin` also reach the pins of other workers and of other weights."""
    stand_in_for: list[str] | None = None
    """With this, `pins` first has the worker keep exactly these of other workers' pins."""
    orphans: list[str] = []
    """A `pin` that replaces none of the worker's own replaces one of these records."""
    salt: str | None = None
    """An empty one selects what has no `cache_salt`."""
    retention: Retention | None = None
    """For `retain`, which applies it to what the tiers hold of the prompt."""

    def selects_salt(self, salt: str | None) -> bool:
        """Tell whether the job may see and change what has this `cache_salt`."""
        return self.salt in (None, salt or "")


class Cancel(Tagged, frozen=True):
    """Has a worker end a job, and free what the job holds."""

    job: str


class Resync(Tagged, frozen=True):
    """A report was missed, so the next must list every prefix."""


class Drain(Tagged, frozen=True):
    """Has a worker finish its jobs, and then leave all of its routers."""


class Welcome(Tagged, frozen=True):
    """Tells a worker that it has joined."""

    sibling_ports: list[int] = []
    """The router's other processes take workers at these ports of the same address."""


class AskRouters(Tagged, frozen=True):
    """Has a worker put a question to its other routers. Each answers with `Managed`, as it does."""

    job: str
    topic: str
    arguments: dict[str, Any] = {}


class Rejected(Tagged, frozen=True):
    """Tells a worker that it may not join, and why."""

    reason: str


# ---- worker to router ----


class WorkerInfo(Record, frozen=True):
    """Describes one life of a worker. Only the scope changes within it, with the weights."""

    id: str
    incarnation: str
    role: Role
    pid: int
    model: str
    scope: Scope
    context: Count
    vocabulary: Count
    handoff_address: str
    block_tokens: Annotated[int, msgspec.Meta(ge=1)]
    token_bytes: Count
    chunk_tokens: Annotated[int, msgspec.Meta(ge=1)]
    lends: bool = False
    has_checkpoints: bool = False
    """True if a cached prefix can be used only up to one of its checkpoints."""
    url: str | None = None
    """Set if the engine answers HTTP itself."""
    aliases: list[str] = []
    data_parallel_rank: int | None = None
    """Set if the server at `url` has several engines, each of which is a worker."""
    version: str = ""
    """Its release of kvfabric."""
    tells_folders_apart: bool = False
    """Without this, a `Manage` that names one folder's entries selects nothing."""

    @property
    def headers(self) -> dict[str, str]:
        """A request to `url` needs these headers in order to reach this very worker."""
        rank = self.data_parallel_rank
        return {} if rank is None else {"x-data-parallel-rank": str(rank)}

    def ticket(self, name: str) -> Ticket:
        """Return the ticket of the offer that this worker will make under that name."""
        return Ticket(name, self.id, self.incarnation, self.handoff_address)


class Change(Record, frozen=True):
    """Lists prefixes that a tier has gained and lost, as little-endian 64-bit hints."""

    added: bytes
    removed: bytes


class TierUse(Record, frozen=True):
    """Says how full one tier is, in bytes and entries, and what it has counted."""

    budget: int
    used: int
    entries: int
    counters: dict[str, int]
    owner: str = ""
    """Names the host's cache that has the tier. It is empty if the worker has it alone."""


class Report(Tagged, frozen=True):
    """Registration and heartbeat in one, so that a new router needs to ask nothing."""

    info: WorkerInfo
    blocks: BlockCounts
    jobs: list[str]
    load: Load
    tiers: dict[str, TierUse]
    number: int
    prefixes: dict[str, Change]
    """These are each tier's changes since the last report, or all that it holds if `complete`."""
    complete: bool
    draining: bool = False
    adapters: dict[str, str] = {}
    """The content of each LoRA adapter that the engine has, by name."""
    other_jobs: Count = 0
    """`jobs` are this router's. This counts those of the others."""


class Output(Tagged, frozen=True):
    """Carries one token that a built-in decoder has generated."""

    job: str
    index: Count
    token: Count
    finish: Literal["stop", "length"] | None
    receipt: Receipt | None
    """This is sent with the first token, and again when it has changed."""


class Loaded(Tagged, frozen=True):
    """Answers `Expect`, once the decoder has the prompt's KV or starts to compute it."""

    job: str
    receipt: Receipt
    seen: SeenPrompt | None = None


class FirstToken(Tagged, frozen=True):
    """Follows `Loaded` once the decoder has made a token, which an unstreamed answer would hide."""

    job: str


class Managed(Tagged, frozen=True):
    """Answers `Manage`, with rows of results or the reason for a refusal."""

    job: str
    rows: list[dict[str, Any]]
    refusal: str | None = None


class PinRecord(Record, frozen=True):
    """Says, in a row about a pin, how the worker that answers stands to it."""

    id: str
    owner: str
    """The worker that it was made at. It is empty for a pin in a shared tier."""
    is_kept: bool
    can_keep: bool
    is_newer: bool
    """True if the worker has started after the pin was made, as a successor has."""


class Measured(Tagged, frozen=True):
    """Reports a read from the worker `source`, from which the router learns the link's speed."""

    source: str
    bytes: int
    seconds: float


class Failed(Tagged, frozen=True):
    """Says that a job has ended without its result."""

    job: str
    reason: str


class Leaving(Tagged, frozen=True):
    """Says that the worker is shutting down or going to sleep, or else has this `trouble`."""

    trouble: str | None = None


Job = Prefill | Decode | Lend | Expect | Manage | AskRouters
RoutingMessage = (
    Job | Cancel | Resync | Drain | Welcome | Rejected
    | Report | Output | Loaded | FirstToken | Managed | Measured | Failed | Leaving
)  # fmt: skip
