"""Following vLLM as it pauses, gives its KV cache's memory up, and wakes again."""

import contextlib
import time
from collections.abc import Iterator

from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.keeping import Keeper
from kvfabric.engines.vllm.metadata import RankHandshake
from kvfabric.engines.vllm.offers import Offers

LENDS_TIMEOUT_S = 5.0
"""A reset waits this long for the peers that have just begun to read a prefix."""


class Sleep:
    """Takes a sleeping engine out of service. It belongs to vLLM's scheduler thread.

    To sleep, vLLM pauses, ends its requests and empties its pool. A pause that keeps the requests
    or the pool is taken to be short, and the worker stays, unless its ranks stop answering.
    """

    def __init__(
        self, adapter: VllmAdapter, keeper: Keeper, offers: Offers, ranks: list[RankHandshake]
    ) -> None:
        self._adapter = adapter
        self._keeper = keeper
        self._offers = offers
        self._loop = adapter.worker.loop
        self._ranks = ranks
        self._is_ending_requests = False

    def on_pause(self, *, keeps_requests: bool) -> None:
        """Record that vLLM's scheduler has paused."""
        self._adapter.is_paused = True
        self._is_ending_requests = not keeps_requests
        if (
            self._is_ending_requests and self._adapter.queue.requests
        ):  # Waiting for them may take long.
            self._loop.post(self._adapter.server.on_sleep)

    def on_resume(self) -> None:
        """Record that vLLM's scheduler runs again, as it does once all its memory is back."""
        self._adapter.is_paused = self._is_ending_requests = False
        self._loop.post(self._adapter.server.on_wake, [rank.pulse for rank in self._ranks])

    @contextlib.contextmanager
    def emptying_pool(self, *, is_only_connector: bool) -> Iterator[None]:
        """Wrap a reset that fails unless every block is free. The pins come back by themselves.

        Beside another connector, which may still read them, a prefill's blocks are left to vLLM.
        """
        adapter = self._adapter
        if self._is_ending_requests:
            self._loop.post(adapter.server.on_sleep)

        async def release_pins() -> None:
            adapter.worker.release_all()

        self._loop.run(release_pins())
        self._keeper.give_up()
        deadline = time.monotonic() + LENDS_TIMEOUT_S
        while True:
            adapter.holder.catch_up(is_idle=False)
            are_read = not is_only_connector or self._offers.free_without_a_step()
            if (are_read and not adapter.holder.expects_release) or time.monotonic() > deadline:
                break
            time.sleep(0.005)
        try:
            yield
        finally:
            adapter.holder.catch_up(is_idle=not adapter.queue.requests)
            self._loop.post(adapter.index.forget_lost)

    def on_handshakes(self, ranks: list[RankHandshake]) -> None:
        """Serve the memory that the ranks have registered on waking, if it is new."""
        if ranks == self._ranks:
            return
        self._ranks = ranks
        self._loop.run(self._adapter.renew(ranks))
        if not self._adapter.is_paused:  # The patch that reports pauses may be off.
            self.on_resume()
