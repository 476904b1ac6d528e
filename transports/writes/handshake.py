"""How a channel for writes begins. After this, native/writes.c has it.

The writer proves that it has the cluster's secret, and all that follows is encrypted and numbered
under keys from that secret. It sends `Hello`, gets `Welcome`, and sends the descriptors that the
reader lacks. When either side's regions change, the writer opens a new channel in place of the old.
"""

import secrets
import socket
from typing import NamedTuple, Self, TypeVar

import msgspec

from kvfabric.base.errors import ProtocolError, UsageError
from kvfabric.base.net import join_address, split_address
from kvfabric.base.secret import control_secret, derive_key
from kvfabric.base.sizes import MIB
from kvfabric.transports import _core
from kvfabric.transports.lanes.encrypted import SealedFrames, agree
from kvfabric.transports.lanes.sockets import TOKEN_BYTES

VERSION = 1
MAX_MESSAGE_BYTES = 32 * MIB
_SCHEME = "kvfabric://"

Message = TypeVar("Message")


class Address(NamedTuple):
    """An engine's port, and an id without which a late write could reach its successor's pages."""

    host: str
    port: int
    instance: str

    @classmethod
    def new(cls, host: str, port: int) -> Self:
        """Draw the address of an engine that listens there."""
        return cls(host, port, secrets.token_hex(8))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an address, or raise UsageError."""
        place, _, instance = text.removeprefix(_SCHEME).partition("/")
        if not (text.startswith(_SCHEME) and instance):
            raise UsageError(f"the peer {text!r} does not use kvfabric's engine, and we do")
        return cls(*split_address(place), instance)

    def __str__(self) -> str:
        return f"{_SCHEME}{join_address(self.host, self.port)}/{self.instance}"


class Hello(msgspec.Struct, frozen=True):
    """Opens a channel. The reader first ends the one that it `replaces`, and waits for its read."""

    version: int
    writer: str
    reader: str
    channel: int
    replaces: int | None
    regions: list[int]
    verify: bool


class Welcome(msgspec.Struct, frozen=True):
    """Has the reader's directory, and the writer's regions that it lacks. Or it has a `refusal`."""

    entries: bytes = b""
    unknown: list[int] = []
    refusal: str | None = None


def _key(purpose: str) -> bytes:
    """Without a secret, an engine listens only on loopback or on a network that its user trusts."""
    return derive_key(control_secret() or "", purpose)


def token() -> bytes:
    """Return what a writer proves to have, to be let in."""
    return _key("writes token")[:TOKEN_BYTES]


class Handshake:
    """One side of a connection whose writer has been let in. It belongs to one thread."""

    def __init__(self, connection: socket.socket, *, serves: bool) -> None:
        self._connection = connection
        self._serves = serves
        self._frames = SealedFrames(connection, _key("writes"), serves=serves)

    def send(self, message: object) -> None:
        """Send the next message."""
        self._frames.send(msgspec.msgpack.encode(message))

    def receive(self, kind: type[Message]) -> Message:
        """Receive the next message, or raise ProtocolError."""
        try:
            return msgspec.msgpack.decode(self._frames.receive(MAX_MESSAGE_BYTES), type=kind)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"{error}. Run the same kvfabric on both sides") from None

    def finish(self) -> "_core.WriteChannel":
        """Hand the connection to the C core, under new keys."""
        sealing = agree([self._connection], _key("writes"), serves=self._serves)
        self._connection.settimeout(None)
        return _core.write_channel(self._connection.fileno(), sealing)
