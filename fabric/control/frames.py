"""How messages go on the wire. A frame is the MessagePack array [version, message, ...]."""

import logging
from collections.abc import Iterable
from typing import get_args

import msgspec

from kvfabric.base.errors import ProtocolError
from kvfabric.control.handoff import HandoffMessage
from kvfabric.control.peers import PeerMessage
from kvfabric.control.ranks import RankMessage
from kvfabric.control.records import Ping, Tagged
from kvfabric.control.routing import RoutingMessage

log = logging.getLogger(__name__)

VERSION = 3
"""This stays as it is, because messages change only in ways that older peers can read."""

Message = RoutingMessage | HandoffMessage | PeerMessage | RankMessage | Ping
assert set(get_args(Message)) == set(Tagged.__subclasses__())

_MALFORMED = "got a malformed message: %s"
_FAILURES = (msgspec.DecodeError, RecursionError, UnicodeError, IndexError)
_parts = msgspec.msgpack.Decoder(list[msgspec.Raw])
_versions = msgspec.msgpack.Decoder(int)
_messages: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    """Return a frame with one message."""
    return msgspec.msgpack.encode((VERSION, message))


def join(encoded_messages: Iterable[bytes]) -> bytes:
    """Return one frame for messages that have been encoded one by one."""
    return msgspec.msgpack.encode((VERSION, *map(msgspec.Raw, encoded_messages)))


def decode(frame: bytes) -> list[Message]:
    """Parse a peer's frame. Raise ProtocolError if it has another version, or nothing to read.

    A message that we cannot read, as one of a later release, does not cost the others in its frame.
    """
    try:
        parts = _parts.decode(frame)
        version = _versions.decode(parts[0])
    except _FAILURES as error:
        raise ProtocolError(_MALFORMED % error) from None
    if version != VERSION:
        older = "the peer" if version < VERSION else "this process"
        raise ProtocolError(
            f"got a message of version {version}, and we speak {VERSION}. "
            f"Upgrade kvfabric in {older}."
        )
    messages: list[Message] = []
    cause = None
    for part in parts[1:]:
        try:
            messages.append(_messages.decode(part))
        except _FAILURES as error:
            cause = str(error)
    if cause is not None:
        if not messages:
            raise ProtocolError(_MALFORMED % cause)
        log.warning(_MALFORMED, cause)
    return messages
