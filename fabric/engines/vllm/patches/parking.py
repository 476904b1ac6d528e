"""Keeping a request out of vLLM's queues while it waits for a prefiller, a peer or a search.

A connector can only answer "not known yet", and vLLM then repeats the request's prefix lookup at
every step. So the request is parked until the answer is known. vLLM still counts it as waiting,
and ends it as any other. The patch `engine.PARKING` calls this, and checks what it relies on.
vLLM's own source says "parked" of something else: a request whose load has begun.
"""

from collections import deque
from concurrent.futures import Future
from operator import attrgetter
from typing import Any

from kvfabric.engines.vllm.patches.versions import has_release


class Parking:
    """Holds the requests that cannot be scheduled yet. It belongs to vLLM's scheduler thread."""

    def __init__(self) -> None:
        self._leaving: dict[Any, Future[Any]] = {}
        """These are still in vLLM's queues, which must not change in the midst of a step."""
        self._parked: dict[str, Any] = {}
        self._due: deque[str] = deque()
        """Any thread adds the id of a request whose wait has ended."""
        self._tally: Any = None

    def __len__(self) -> int:
        return len(self._parked)

    def park(self, request: Any, until: "Future[Any]") -> None:
        """Have vLLM leave a queued request alone from its next step on, until a future is done."""
        self._leaving[request] = until

    def wake_all(self) -> None:
        """Have vLLM ask about every request again."""
        self._leaving.clear()
        self._due.extend(self._parked)

    def forget(self, request: Any) -> None:
        """Drop a request that has ended or runs, whether or not it has waited."""
        self._leaving.pop(request, None)
        if self._parked.pop(request.request_id, None) is not None and self._tally is not None:
            self._tally.discard(self, request)

    def before_step(self, scheduler: Any) -> None:
        """Move requests out of the scheduler's queues, and back into them."""
        if self._leaving:
            self._take_out(scheduler)
        if self._due:
            self._put_back(scheduler)

    def _take_out(self, scheduler: Any) -> None:
        leaving = {request: until for request, until in self._leaving.items() if not until.done()}
        self._leaving.clear()
        if not leaving:
            return
        scheduler.waiting.remove_requests(leaving)
        scheduler.async_kv_waiting.remove_requests(leaving)
        scheduler.deferred_waiting.update(leaving)
        self._tally = scheduler.queued_workload_tally if has_release((0, 35)) else None
        for request, until in leaving.items():
            self._parked[request.request_id] = request
            if self._tally is not None:
                self._tally.add(self, request)
            self._wake_after(until, request.request_id)

    def _wake_after(self, until: "Future[Any]", request_id: str) -> None:
        until.add_done_callback(lambda _: self._due.append(request_id))

    def _put_back(self, scheduler: Any) -> None:
        due = {self._due.popleft() for _ in range(len(self._due))}
        woken = [self._parked.pop(each) for each in due if each in self._parked]
        queue = scheduler.async_kv_waiting if _limits_loads(scheduler) else scheduler.waiting
        if scheduler.policy.name == "PRIORITY":
            for request in woken:
                queue.add_request(request)
            return
        head = []  # Each gets back the place that it would have kept.
        for request in sorted(woken, key=attrgetter("arrival_time")):
            while queue and _goes_before(queue.peek_request(), request):
                head.append(queue.pop_request())
            head.append(request)
        for request in reversed(head):
            queue.prepend_request(request)


def _limits_loads(scheduler: Any) -> bool:
    """Tell whether vLLM keeps the requests that may load in a queue of their own."""
    config = scheduler.scheduler_config
    per_step = has_release((0, 35)) and config.max_async_kv_loads_per_step
    return bool(config.max_num_inflight_kv_loads or per_step)


def _goes_before(queued: Any, woken: Any) -> bool:
    return bool(queued.num_preemptions or queued.arrival_time <= woken.arrival_time)
