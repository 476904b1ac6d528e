"""A tier in Redis or Valkey."""

from collections.abc import Sequence
from importlib import import_module

from kvfabric.base.errors import UsageError, describe
from kvfabric.cache.tier import Bytes, Tier

TIMEOUT_S = 3.0


class RedisTier(Tier):
    """Keeps each entry in a Redis string. Any thread may call it: its client pools connections."""

    def __init__(self, place: str, namespace: str) -> None:
        super().__init__(place, namespace)
        try:
            redis = import_module("redis")
        except ImportError:
            raise UsageError('--redis needs its client: pip install "redis[hiredis]"') from None
        # One immediate retry replaces a connection that dates from before the server restarted.
        no_backoff = import_module("redis.backoff").NoBackoff()
        retry_once = import_module("redis.retry").Retry(no_backoff, 1)
        try:
            self._client = redis.Redis.from_url(
                place,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                socket_read_size=1 << 20,
                retry=retry_once,
            )
        except ValueError as error:
            raise UsageError(f"--redis is not a Redis URL: {describe(error)}") from None
        self._prefix = f"kvfabric:{namespace}:"

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Store the entry with a single SET, which is atomic."""
        self._client.set(self._prefix + name, b"".join(parts))

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Read with GETRANGE, which answers a missing key with no bytes."""
        return self._client.getrange(self._prefix + name, start, start + length - 1) or None

    def delete(self, name: str) -> None:
        """Remove the entry with UNLINK, so that the server frees it in the background."""
        self._client.unlink(self._prefix + name)

    def names(self) -> set[str]:
        """List the namespace with SCAN, which does not hold up the server's other clients."""
        keys = self._client.scan_iter(f"{self._prefix}*", count=10_000)
        return {key.decode(errors="replace").removeprefix(self._prefix) for key in keys}
