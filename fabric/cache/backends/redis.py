"""A tier in Redis or Valkey."""

from collections.abc import Sequence
from importlib import import_module

from kvfabric.base.errors import UsageError, describe
from kvfabric.cache.tier import Bytes, Tier

TIMEOUT_S = 3.0


class RedisTier(Tier):
    def __init__(self, place: str, namespace: str) -> None:
        super().__init__(place, namespace)
        try:
            redis = import_module("redis")
        except ImportError:
            raise UsageError('--redis needs its client: pip install "redis[hiredis]"') from None
        no_retry = import_module("redis.retry").Retry(import_module("redis.backoff").NoBackoff(), 1)
        try:
            self._client = redis.Redis.from_url(
                place,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                socket_read_size=1 << 20,
                retry=no_retry,  # but for one, which replaces a connection from before a restart
            )
        except ValueError as error:
            raise UsageError(f"--redis is not a Redis URL: {describe(error)}") from None
        self._prefix = f"kvfabric:{namespace}:"

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        self._client.set(self._prefix + name, b"".join(parts))

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        return self._client.getrange(self._prefix + name, start, start + length - 1) or None

    def delete(self, name: str) -> None:
        self._client.unlink(self._prefix + name)

    def names(self) -> set[str]:
        keys = self._client.scan_iter(f"{self._prefix}*", count=10_000)
        return {key.decode(errors="replace").removeprefix(self._prefix) for key in keys}
