"""A tier in Redis or Valkey, on one server or on a cluster."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from kvfabric.base.errors import UsageError
from kvfabric.cache.backends.tier import Bytes, Listed, ReadNext, Room, Tier, TierFull

log = logging.getLogger(__name__)

TIMEOUT_S = 3.0
"""A call fails after this long without progress."""
RESERVE = 1 / 8
"""This share of `maxmemory` is left to other programs' writes, and to those of other workers."""
_SENT_AT_ONCE = 512 << 10
_UNLIMITED_S = 1.0
"""A server that shows no limit on its memory is asked again after this long."""
_LEAST_READ_BYTES = 256 << 10
_SCAN_PAGE = 10_000
_ECHO_OF_ARGUMENTS = ", with args beginning with"
_WRONG_URL = (
    "--redis is not a Redis URL. Give redis://USER:PASSWORD@HOST:PORT/DB, rediss://... for TLS, or "
    "unix:///PATH, with only options that redis-py knows. Percent-encode a password's special "
    "characters: / as %2F, # as %23, ? as %3F, @ as %40, [ as %5B, ] as %5D and % as %25."
)


class RedisTier(Tier):
    """Keeps each entry in a Redis string. Any thread may call it: its client pools connections.

    It first connects when it is first used, and then asks the server whether it is in a cluster.
    """

    def __init__(self, place: str, namespace: str) -> None:
        super().__init__(place, namespace)
        try:
            self._redis = import_module("redis")
        except ImportError:
            raise UsageError('--redis needs its client: pip install "redis[hiredis]"') from None
        # One immediate retry replaces a connection that dates from before the server restarted.
        no_backoff = import_module("redis.backoff").NoBackoff()
        self._settings = {
            "socket_timeout": TIMEOUT_S,
            "socket_connect_timeout": TIMEOUT_S,
            "socket_read_size": 1 << 20,
            "retry": import_module("redis.retry").Retry(no_backoff, 1),
        }
        self._named_server = self._client_of_named_server()
        self._chosen_client: Any = None
        self._prefix = f"kvfabric:{namespace}:"
        self._unlimited_until = 0.0
        self._has_warned = False

    def _client_of_named_server(self) -> Any:
        """Make a client of the server in the URL, without connecting to it."""
        try:
            _check_password_is_whole(self.place)
            errors = self._redis.exceptions
            # After a failover, our connections lead to a replica. A new one finds the primary.
            demoted = [errors.ReadOnlyError, errors.MasterDownError]
            client = self._redis.Redis.from_url(
                self.place,
                retry_on_error=[errors.ConnectionError, errors.TimeoutError, *demoted],
                redis_connect_func=_log_in_and_send_in_slices,
                **self._settings,
            )
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # This refuses an unknown option.
        except (ValueError, TypeError, self._redis.RedisError):
            # The client's own message quotes the part that it refuses, which may be a password.
            raise UsageError(_WRONG_URL) from None
        return client

    def _choose_client(self) -> Any:
        """Return a client of the whole cluster if the server is in one, or else of the server."""
        try:
            # Unlike INFO and CLUSTER, this command cannot be denied to a user.
            hello = self._named_server.execute_command("HELLO")
        except self._redis.ResponseError:  # It is a proxy, or older than Redis 6.2.
            return self._named_server
        if not isinstance(hello, dict):
            hello = dict(zip(hello[::2], hello[1::2], strict=True))
        if hello.get(b"mode") != b"cluster":
            return self._named_server
        self._named_server.connection_pool.disconnect(inuse_connections=False)
        cluster = self._redis.RedisCluster.from_url(
            self.place,
            require_full_coverage=False,
            # The URL's name must stay in use, since it may outlive the addresses of all nodes.
            dynamic_startup_nodes=False,
            redis_connect_func=_send_in_slices,
            **self._settings,
        )
        # If the URL's node fails, the others must tell us who has taken its place.
        for node in cluster.get_nodes():
            cluster.nodes_manager.startup_nodes.setdefault(node.name, node)
        return cluster

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """Lend the right client for the server, and keep the password out of its errors."""
        try:
            # Threads that race here each make a good client. A lock would add up their timeouts.
            if self._chosen_client is None:
                self._chosen_client = self._choose_client()
            yield self._chosen_client
        except self._redis.exceptions.OutOfMemoryError:
            raise TierFull("the Redis server is at its maxmemory") from None
        except Exception as error:
            # A server that does not know the command to log in quotes its arguments back.
            complaint, echo, _ = str(error).partition(_ECHO_OF_ARGUMENTS)
            if echo:
                raise self._redis.ResponseError(complaint) from None
            raise

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Store the entry with a single SET, which is atomic."""
        value = memoryview(b"".join(parts))  # The client sends a view without copying it again.
        with self._client() as client:
            client.set(self._prefix + name, value)

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Read with GETRANGE, which answers a missing key with no bytes."""
        last = start + max(length, 1) - 1  # Redis would take -1 for the end of the value.
        with self._client() as client:
            found: bytes = client.getrange(self._prefix + name, start, last)
        return found[:length] if found else None

    @contextlib.contextmanager
    def reading(self, name: str, size: int) -> Iterator[ReadNext]:
        """Fetch a range at a time. One reply of many MiB is slower, and holds up the server."""
        position = 0
        fetched = memoryview(b"")

        def read_next(count: int) -> Bytes:
            nonlocal position, fetched
            count = min(count, size - position)
            if len(fetched) < count:
                length = max(_LEAST_READ_BYTES // count, 1) * count
                fetched = memoryview(self.get(name, position, length) or b"")
            head, fetched = fetched[:count], fetched[count:]
            position += len(head)
            return head

        yield read_next

    def delete(self, name: str) -> None:
        """Remove the entry with UNLINK, so that the server frees it in the background."""
        with self._client() as client:
            client.unlink(self._prefix + name)

    def names(self) -> Iterator[str]:
        """List the namespace with SCAN, which does not hold up the server's other clients."""
        with self._client() as client:
            for key in client.scan_iter(f"{self._prefix}*", count=_SCAN_PAGE):
                yield key.decode(errors="replace").removeprefix(self._prefix)

    def values_beside(self, is_wanted: Callable[[str], bool]) -> Iterator[Listed]:
        with self._client() as client:
            keys = client.scan_iter("kvfabric:*:*", count=_SCAN_PAGE)
            split = ((key, *key.decode(errors="replace").split(":", 2)[1:]) for key in keys)
            wanted = (each for each in split if is_wanted(each[1]))
            while page := list(islice(wanted, _SCAN_PAGE)):
                with client.pipeline(transaction=False) as pipeline:
                    for key, _, _ in page:
                        pipeline.strlen(key)
                    sizes = pipeline.execute(raise_on_error=False)  # STRLEN may be denied.
                for (_, namespace, name), size in zip(page, sizes, strict=True):
                    yield namespace, name, size if isinstance(size, int) else None

    def free_room(self, name: str) -> Room | None:
        """Stay below `maxmemory`, where the server would refuse writes or evict anybody's keys."""
        if time.monotonic() < self._unlimited_until:
            return None
        memory = self._memory_at(self._prefix + name)
        limit = int(memory.get("maxmemory", 0))
        if not limit:
            self._unlimited_until = time.monotonic() + _UNLIMITED_S
            return None
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        # The server's allocator rounds a value's size up, by as much as a quarter.
        return Room((limit - used) * 4 // 5, int(limit * RESERVE * 4 / 5))

    def _memory_at(self, key: str) -> dict[str, Any]:
        """Return the memory section of INFO, from the server that has the key."""
        with self._client() as client:
            is_cluster = client is not self._named_server
            where = {"target_nodes": client.get_node_from_key(key)} if is_cluster else {}
            try:
                return dict(client.info("memory", **where))
            except self._redis.ResponseError:
                if not self._has_warned:
                    log.warning("Redis refuses INFO, so we may fill its maxmemory. Grant +info.")
                self._has_warned = True
                return {}

    def holds(self, names: Sequence[str]) -> list[bool]:
        with self._client() as client, client.pipeline(transaction=False) as pipeline:
            for name in names:
                pipeline.exists(self._prefix + name)
            return [bool(count) for count in pipeline.execute()]


def _log_in_and_send_in_slices(connection: Any) -> None:
    connection.on_connect()
    _send_in_slices(connection)


def _send_in_slices(connection: Any) -> None:
    """Have the time limit cover each slice of a command. Python's `sendall` applies it to all."""
    send = partial(type(connection).send_packed_command, connection)

    def send_slices(parts: Sequence[Bytes], *more: Any, **options: Any) -> None:
        slices = [
            memoryview(part)[at : at + _SENT_AT_ONCE]
            for part in parts
            for at in range(0, len(part), _SENT_AT_ONCE)
        ]
        send(slices, *more, **options)

    connection.send_packed_command = send_slices


def _check_password_is_whole(url: str) -> None:
    """Raise ValueError if a bare /, ? or # may have cut the URL's password short.

    The client would take the password's beginning for a host or a port, and show it in errors.
    """
    parts = urlsplit(url)
    if "#" in url or (parts.netloc and "@" in parts.path + parts.query):
        raise ValueError
