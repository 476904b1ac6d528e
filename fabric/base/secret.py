"""The cluster's shared secret. It comes from the environment, and so never shows in arguments."""

import hashlib
import hmac
import os
import secrets
from functools import cache
from pathlib import Path

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.net import is_loopback

SHORTEST = 16
RUN_SECRET = "KVFABRIC_RUN_SECRET"
"""A command gives its `run_secret` to the routers that it starts in this variable."""
LAUNCH_SECRET = "KVFABRIC_LAUNCH_SECRET"
"""A launcher gives its `run_secret` to all its processes in this one, for lack of a cluster's."""
_HOW = "Make one with `openssl rand -hex 32`"


def cluster_secret() -> str | None:
    """Return the secret in KVFABRIC_SECRET_FILE or else KVFABRIC_SECRET, or None without one."""
    path = os.environ.get("KVFABRIC_SECRET_FILE")
    secret = _first_read(path) if path else os.environ.get("KVFABRIC_SECRET") or None
    if secret is not None and len(secret.strip()) < SHORTEST:
        raise UsageError(f"the cluster secret has fewer than {SHORTEST} characters. {_HOW}.")
    return secret and secret.strip()


@cache
def _first_read(path: str) -> str:
    """A process keeps the secret that it started with, even if the file is changed or removed."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(1 << 16)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read the secret from {path}: {describe(error)}") from None


def control_secret() -> str | None:
    """Return what the cluster's processes prove to one another. It never seals what is stored."""
    return cluster_secret() or os.environ.get(LAUNCH_SECRET) or None


@cache
def run_secret() -> str:
    """Return a random secret that lasts as long as the command that the user has started."""
    return os.environ.get(RUN_SECRET) or secrets.token_hex(32)


@cache
def _stretched(secret: str) -> bytes:
    return hashlib.scrypt(os.fsencode(secret), salt=b"kvfabric", n=1 << 14, r=8, p=1, dklen=32)


def derive_key(secret: str, purpose: str) -> bytes:
    """Derive a 32-byte key from the secret. Keys for different purposes are unrelated."""
    return hmac.digest(_stretched(secret), purpose.encode(), "sha256")


def admin_key(secret: str) -> str:
    """Return the API key that makes its bearer an admin of every router with this secret."""
    return derive_key(secret, "admin key").hex()


def engine_path() -> str | None:
    """Return the path below which a guarded engine answers, or None without a secret."""
    secret = control_secret()
    return secret and f"/{derive_key(secret, 'engine').hex()[:32]}"


def for_children() -> dict[str, str]:
    """Return the variables that give a child this process's secret, whatever its file says now."""
    return {"KVFABRIC_SECRET": cluster_secret() or "", "KVFABRIC_SECRET_FILE": ""}


def is_insecure() -> bool:
    """Return whether the user has allowed listening beyond loopback without a secret."""
    return os.environ.get("KVFABRIC_INSECURE", "").lower() in ("1", "true", "yes")


def check_may_listen(host: str, *, insists: bool = False) -> None:
    """Refuse to listen beyond loopback without a secret, unless --insecure allows it.

    A caller that encrypts passes `insists`, which overrides --insecure: the keys travel over
    ZeroMQ, which only the secret protects.
    """
    is_waived = is_insecure() and not insists
    if not (cluster_secret() or is_loopback(host) or is_waived):
        raise UsageError(
            f"listening on {host} needs a cluster secret. {_HOW}, and give it to every process "
            "in KVFABRIC_SECRET or KVFABRIC_SECRET_FILE. On a network that you trust, "
            "--insecure (KVFABRIC_INSECURE=1) does without, but not with --encrypt."
        )
