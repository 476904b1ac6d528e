"""Every message, and how it goes on the wire: the MessagePack array [version, message]."""

import hashlib
from typing import Annotated, Any, Literal, get_args

import msgspec

from kvfabric.base.errors import ProtocolError
from kvfabric.kv.keys import Scope
from kvfabric.kv.layout import Layout
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load

VERSION = 1
HOLE = (1 << 32) - 1

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Role = Literal["prefill", "decode", "both"]


class Record(msgspec.Struct, frozen=True):
    pass


class Tagged(Record, frozen=True, tag=True):
    """A whole message: a map whose `type` is the class's name."""


class Ticket(Record, frozen=True):
    """Names one attempt at one handoff, from one life of one worker."""

    id: str
    lender: str
    incarnation: str
    address: str


class Fetch(Record, frozen=True):
    """A peer's prefix, in a request to vLLM. Its key covers `tokens`; the peer may hold fewer."""

    ticket: Ticket
    tokens: Count


class Prompt(Record, frozen=True):
    tokens: list[Count]
    salt: str | None = None
    tenant: str | None = None
    lossy: bool = False

    def scope(self, base: Scope) -> Scope:
        return msgspec.structs.replace(base, salt=self.salt, tenant=self.tenant, lossy=self.lossy)

    def folded_fields(self) -> dict[str, str | bool | None]:
        return {"tenant": self.tenant, "salt": self.salt, "lossy": self.lossy}

    def folded_salt(self) -> str | None:
        """For an engine whose own prefix cache knows only a salt."""
        if not (self.tenant or self.lossy):
            return self.salt
        return hashlib.sha256(msgspec.json.encode([self.tenant, self.lossy, self.salt])).hexdigest()


class Sampling(Record, frozen=True):
    max_tokens: Count
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    ignore_eos: bool = False


class Receipt(msgspec.Struct):
    """How a request's KV reached its decoder. Clients see it as `kvfabric`."""

    prefill: str | None = None
    decode: str | None = None
    transport: str | None = None
    lane: str | None = None
    bytes: int = 0
    transferred_tokens: int = 0
    recomputed_tokens: int = 0
    transfer_ms: float = 0.0
    retries: int = 0
    fallbacks: list[str] = []
    hits: dict[str, int] = {}
    """The cached tokens, by where they were found: a tier, or `peer`."""
    timeline_ms: dict[str, float] = {}
    """When the decoder saw each step of the handoff, counted from its asking."""


# ---- router to worker ----


class Prefill(Tagged, frozen=True):
    job: str
    ticket: Ticket
    prompt: Prompt
    fetch: Ticket | None = None
    """For a prefix that a peer lends."""


class Lend(Tagged, frozen=True):
    """Offer what you hold of this prompt, and compute nothing."""

    job: str
    ticket: Ticket
    prompt: Prompt


class Expect(Tagged, frozen=True):
    """For an engine with its own HTTP server: a request of this name is on its way there."""

    job: str
    tokens: Count
    """Those that it is likely to compute."""
    lends: bool


class Decode(Tagged, frozen=True):
    job: str
    ticket: Ticket | None
    prompt: Prompt
    sampling: Sampling
    generated: list[Count] = []
    """What the client already has from an earlier attempt."""
    fetch: Ticket | None = None


class Manage(Tagged, frozen=True):
    """From the cache's controller. Fields that are None select everything."""

    job: str
    action: Literal[
        "lookup", "resolve", "list", "explain", "pins", "pin", "unpin",
        "compress", "copy", "drop", "clear",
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
    fetch: Ticket | None = None


class Cancel(Tagged, frozen=True):
    job: str


class Resync(Tagged, frozen=True):
    """A report was missed, so the next must list every prefix."""


class Rejected(Tagged, frozen=True):
    reason: str


# ---- worker to router ----


class WorkerInfo(Record, frozen=True):
    """What stays the same for one life of a worker."""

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
    url: str | None = None
    """Of an engine that answers HTTP itself."""
    aliases: list[str] = []

    def ticket(self, name: str) -> Ticket:
        return Ticket(name, self.id, self.incarnation, self.handoff_address)


class Change(Record, frozen=True):
    """Hints of prefixes, as little-endian 64-bit numbers."""

    added: bytes
    removed: bytes


class TierUse(Record, frozen=True):
    budget: int
    used: int
    entries: int
    counters: dict[str, int]


class Report(Tagged, frozen=True):
    """Registration and heartbeat in one, so that a new router needs to ask nothing."""

    info: WorkerInfo
    blocks: BlockCounts
    jobs: list[str]
    load: Load
    tiers: dict[str, TierUse]
    number: int
    prefixes: dict[str, Change]
    """By tier: since the report before this one, or all of them if `complete`."""
    complete: bool
    draining: bool = False


class Output(Tagged, frozen=True):
    job: str
    index: Count
    token: Count
    finish: Literal["stop", "length"] | None
    receipt: Receipt | None
    """Sent when it has changed."""


class Loaded(Tagged, frozen=True):
    """The answer to `Expect`, once the decoder has the prompt's KV or starts to compute it."""

    job: str
    receipt: Receipt


class FirstToken(Tagged, frozen=True):
    """Follows `Loaded` once the decoder has made a token, which an unstreamed answer would hide."""

    job: str


class Managed(Tagged, frozen=True):
    job: str
    rows: list[dict[str, Any]]
    refusal: str | None = None


class Measured(Tagged, frozen=True):
    """A read from the worker `source`."""

    source: str
    bytes: int
    seconds: float


class Failed(Tagged, frozen=True):
    job: str
    reason: str


class Leaving(Tagged, frozen=True):
    pass


# ---- decoder to prefiller, and back ----


class Shard(Record, frozen=True):
    """One rank's pool: a layout for each KV group, and the region that holds them."""

    layouts: list[Layout]
    descriptor: bytes


class Ready(Record, frozen=True):
    """Every layer holds `tokens`, and the first `layers` hold `ahead`."""

    tokens: Count = 0
    layers: Count = 0
    ahead: Count = 0


class Origin(Record, frozen=True):
    """What the lender knows that belongs on the receipt."""

    hits: dict[str, Count] = {}
    fallbacks: list[str] = []


class Want(Tagged, frozen=True):
    """Asks for the offer and renews the lease. It is repeated, so a lost message only delays."""

    ticket: str
    incarnation: str
    reader: str
    readers: Count
    needs_shards: bool


class Waiting(Tagged, frozen=True):
    ticket: str
    expected: bool


class Offer(Tagged, frozen=True):
    ticket: str
    lease: str
    prompt_key: bytes
    tokens: Count
    origin: Origin
    blocks: list[list[Count]]
    """A block table for each KV group. `HOLE` stands for a block that is no longer kept."""
    ready: Ready
    shards: list[Shard] | None


class Progress(Tagged, frozen=True):
    ticket: str
    lease: str
    ready: Ready


class Refusal(Tagged, frozen=True):
    ticket: str
    reason: str


class Release(Tagged, frozen=True):
    ticket: str
    lease: str | None
    reader: str
    readers: Count


class Released(Tagged, frozen=True):
    ticket: str
    lease: str | None
    reader: str
    held: bool


class Ping(Tagged, frozen=True):
    """A lender sends it back, so that a reader with nothing to ask knows that it lives."""


class Written(Tagged, frozen=True):
    """From one of the lender's own ranks. It announces what all of them have written."""

    ticket: str
    rank: Count
    ready: Ready


Job = Prefill | Decode | Lend | Expect | Manage
Message = (
    Job | Cancel | Resync | Rejected
    | Report | Output | Loaded | FirstToken | Managed | Measured | Failed | Leaving
    | Want | Waiting | Offer | Progress | Refusal | Release | Released | Ping | Written
)  # fmt: skip
assert set(get_args(Message)) == set(Tagged.__subclasses__())

_envelopes = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_messages: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode((VERSION, message))


def decode(frame: bytes) -> Message:
    try:
        version, body = _envelopes.decode(frame)
        if version != VERSION:
            raise ProtocolError(
                f"got a message of version {version}, and we speak {VERSION}. "
                "Run the same kvfabric everywhere."
            )
        return _messages.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ProtocolError(f"got a malformed message: {error}") from None
