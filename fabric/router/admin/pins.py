"""The pins of a whole cluster: listing each once, and finding keepers for those of absent workers.

A worker's id may change at each start, as a pod's does, and only a router knows who is there.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from operator import itemgetter

import msgspec
from msgspec.structs import replace

from kvfabric.cache.store.opening import OWN_TIERS
from kvfabric.control.routing import Manage, PinRecord
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError

SETTLE_S = 1.0
"""Once no worker has come or gone for this long, newer workers take on the absent ones' pins."""
ROUND_S = 60.0
"""After this long any worker may, since no successor seems to come. It is tried this often."""
ROUND_TIMEOUT_S = 30.0


async def ask_about_pins(
    caches: WorkerCaches, job: Manage, worker: str | None = None
) -> list[Json]:
    """Run `pins` or `unpin`. Without a worker it reaches every record, kept by a worker or not."""
    rows = await caches.ask(replace(job, all_records=worker is None), worker)
    records = [_take_record(row) for row in rows]
    kept = {record.id for record in records if record and record.is_kept}
    pins: dict[object, Json] = {}
    idle: dict[str, Json] = {}
    for row, record in zip(rows, records, strict=True):
        if record is None or record.is_kept:  # Every worker keeps a shared tier's pins.
            pins.setdefault((row["worker"], row["tier"], record.id if record else str(row)), row)
        elif record.id not in kept:
            idle.setdefault(record.id, row | {"idle": True})
    return [*pins.values(), *idle.values()]


async def with_orphans(caches: WorkerCaches, pin: Manage) -> Manage:
    """Tell a `pin` job of its namesakes whose workers are away, and that have no stand-in yet.

    Otherwise a script that pins at each start would leave one more behind each time.
    """
    assert pin.prompt is not None
    if pin.tier not in OWN_TIERS:
        return pin
    prompt = None if pin.name else pin.prompt
    job = Manage("", "pins", prompt, tier=pin.tier, name=pin.name, all_records=True)
    records = list(filter(None, map(_take_record, await caches.ask(job))))
    present = {worker.info.id for worker in caches.workers()}
    away = {record.id for record in records if record.owner not in present}
    return replace(pin, orphans=sorted(away - {each.id for each in records if each.is_kept}))


def _take_record(row: Json) -> PinRecord | None:
    return msgspec.convert(row.pop("record", None), PinRecord | None)


async def find_stand_ins(caches: WorkerCaches) -> None:
    """Have other workers keep the pins of those that are away, until cancelled."""
    lives: set[str] = set()
    due: float | None = None
    while True:
        await asyncio.sleep(SETTLE_S)
        earlier = lives
        lives = {worker.info.incarnation for worker in caches.workers() if not worker.draining}
        if lives != earlier:
            due = None
        elif due is None or time.monotonic() >= due:
            choosing = _choose_stand_ins(caches, only_newer=due is None)
            due = time.monotonic() + ROUND_S
            with contextlib.suppress(ApiError, TimeoutError):
                await asyncio.wait_for(choosing, ROUND_TIMEOUT_S)


async def _choose_stand_ins(caches: WorkerCaches, *, only_newer: bool) -> None:
    job = Manage("", "pins", all_records=True)
    workers = sorted(worker.info.id for worker in caches.workers() if not worker.draining)
    answers = await asyncio.gather(*(caches.ask(job, worker) for worker in workers))
    seen = {
        worker: [(record, row) for row in rows if (record := _take_record(row))]
        for worker, rows in zip(workers, answers, strict=True)
    }
    for worker, wanted in _deal(seen, only_newer).items():
        kept = {
            each.id for each, _ in seen[worker] if each.is_kept and each.owner not in ("", worker)
        }
        if wanted != kept:
            await caches.ask(replace(job, stand_in_for=sorted(wanted)), worker)


def _deal(
    seen: Mapping[str, list[tuple[PinRecord, Json]]], only_newer: bool
) -> dict[str, set[str]]:
    """Return the records that each worker is to stand in for. Every router gets the same result.

    A pin stays where it is kept. Otherwise it goes to the worker with the fewest, which is as a
    rule the newcomer. Pins of one name go to different workers, as they were made.
    """
    wanted: dict[str, set[str]] = {worker: set() for worker in seen}
    names: dict[str, set[object]] = {worker: set() for worker in seen}
    candidates: dict[tuple[str, object], list[str]] = {}
    dealt = set()
    for worker, pins in seen.items():
        for record, row in pins:
            name: object = row["name"], row["tier"], row["tenant"]
            if record.is_kept and record.owner == worker:
                names[worker].add(name)
            elif not record.owner or record.owner in seen:
                continue
            elif record.is_kept and record.id not in dealt:
                dealt.add(record.id)
                names[worker].add(name)
                wanted[worker].add(record.id)
            elif record.can_keep and (record.is_newer or not only_newer):
                candidates.setdefault((record.id, name), []).append(worker)
    for record_id, name in sorted(candidates, key=itemgetter(0)):
        free = [worker for worker in candidates[record_id, name] if name not in names[worker]]
        if free and record_id not in dealt:
            worker = min(free, key=lambda each: len(names[each]))
            names[worker].add(name)
            wanted[worker].add(record_id)
    return wanted
