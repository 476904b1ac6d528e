"""Every message, and how it goes on the wire: the MessagePack array [version, message]."""

from typing import Annotated, Literal, get_args

import msgspec

from kvfabric.base.errors import ProtocolError
from kvfabric.kv.layout import Layout
from kvfabric.kv.pool import BlockCounts

VERSION = 1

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


class Prompt(Record, frozen=True):
    tokens: list[Count]
    salt: str | None = None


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


# ---- router to worker ----


class Prefill(Tagged, frozen=True):
    job: str
    ticket: Ticket
    prompt: Prompt


class Decode(Tagged, frozen=True):
    job: str
    ticket: Ticket | None
    prompt: Prompt
    sampling: Sampling
    generated: list[Count] = []
    """What the client already has from an earlier attempt."""


class Cancel(Tagged, frozen=True):
    job: str


class Rejected(Tagged, frozen=True):
    reason: str


# ---- worker to router ----


class Profile(Record, frozen=True):
    """What stays the same for one life of a worker."""

    id: str
    incarnation: str
    role: Role
    pid: int
    model: str
    revision: str
    dtype: str
    context: Count
    vocabulary: Count
    handoff_address: str


class Report(Tagged, frozen=True):
    """Registration and heartbeat in one, so that a new router needs to ask nothing."""

    profile: Profile
    blocks: BlockCounts
    jobs: list[str]


class Output(Tagged, frozen=True):
    job: str
    index: Count
    token: Count
    finish: Literal["stop", "length"] | None
    receipt: Receipt | None
    """Sent when it has changed."""
    cached_tokens: Count


class Prefilled(Tagged, frozen=True):
    job: str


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
    cached_tokens: Count
    blocks: list[list[Count]]
    """A block table for each KV group."""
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


Message = (
    Prefill | Decode | Cancel | Rejected
    | Report | Output | Prefilled | Failed | Leaving
    | Want | Waiting | Offer | Progress | Refusal | Release | Released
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
