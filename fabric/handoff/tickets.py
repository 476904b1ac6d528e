"""The terms that a ticket states are encrypted, because proxies may show a ticket to their clients.

Opening them takes the offer's key, which a reader has anyway, and the cluster's secret.
"""

import hmac
import os

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.base.secret import control_secret, derive_key
from kvfabric.control.handoff import Terms
from kvfabric.control.records import Ticket

_NONCE_BYTES = 12


def _cipher(key: bytes) -> AESGCM:
    secret = control_secret()
    return AESGCM(hmac.digest(derive_key(secret, "ticket") if secret else b"", key, "sha256"))


def stating(ticket: Ticket, terms: Terms) -> Ticket:
    """Return the ticket with those terms in it."""
    nonce = os.urandom(_NONCE_BYTES)
    sealed = _cipher(terms.key).encrypt(nonce, msgspec.msgpack.encode(terms), None)
    return msgspec.structs.replace(ticket, terms=nonce + sealed)


def stated_terms(ticket: Ticket, key: bytes) -> Terms | None:
    """Return what a ticket says of an offer with that key. Only the producer can confirm it."""
    if not ticket.terms:
        return None
    try:
        nonce, sealed = ticket.terms[:_NONCE_BYTES], ticket.terms[_NONCE_BYTES:]
        terms = msgspec.msgpack.decode(_cipher(key).decrypt(nonce, sealed, None), type=Terms)
    except (InvalidTag, ValueError, msgspec.DecodeError, RecursionError):
        return None
    return terms if terms.key == key else None
