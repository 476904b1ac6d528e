"""The metrics that are read from the workers' latest reports, and so are the same at any router."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric

from kvfabric.control.routing import TierUse
from kvfabric.router.telemetry.instruments import gauge, total
from kvfabric.router.workers.members import Member
from kvfabric.router.workers.membership import Membership


def fleet_metrics(membership: Membership) -> Iterator[Metric]:
    """Yield the metrics whose labels come and go with the workers."""
    yield _workers(membership)
    yield from _indexes(membership)
    yield from _pools(membership)
    yield from _tiers(membership)


def tier_uses(workers: Iterable[Member]) -> dict[tuple[str, str], TierUse]:
    """Return each tier's use, by who has the tier and by its name. A host's cache comes once."""
    uses: dict[tuple[str, str], TierUse] = {}
    for worker in workers:
        for tier, use in worker.report.tiers.items():
            key = use.owner or worker.info.id, tier
            # The reports differ in age, and a counter that fell would look like a restart.
            if key not in uses or _events(use) > _events(uses[key]):
                uses[key] = use
    return uses


def _events(use: TierUse) -> int:
    return sum(use.counters.values())


def _workers(membership: Membership) -> Metric:
    workers = gauge("workers", "Workers that have joined.", "model", "role", "state")
    for cluster in membership.clusters:
        counts = Counter((each.info.role, each.draining) for each in cluster.workers())
        for role in ("prefill", "decode", "both"):
            workers.add_metric([cluster.model, role, "up"], counts[role, False])
            workers.add_metric([cluster.model, role, "draining"], counts[role, True])
    return workers


def _indexes(membership: Membership) -> list[Metric]:
    entries = gauge("index_entries", "Prefixes in the router's index.", "model", "tier")
    ignored = total("index_ignored", "Those that it had no room for.", "model", "tier")
    for cluster in membership.clusters:
        by_revision = [each.scheduler.indexes for each in cluster.revisions.values()]
        for tier in {tier for indexes in by_revision for tier in indexes}:
            indexes = [each[tier] for each in by_revision if tier in each]
            entries.add_metric([cluster.model, tier], sum(map(len, indexes)))
            ignored.add_metric([cluster.model, tier], sum(each.ignored for each in indexes))
    return [entries, ignored]


def _pools(membership: Membership) -> list[Metric]:
    blocks = gauge("pool_blocks", "Blocks of each pool.", "worker", "state")
    gpu = gauge("gpu_utilization_ratio", "Where NVML answers.", "worker")
    queued = gauge("queued_tokens", "Prompt tokens still to compute.", "worker", "role")
    requests = gauge("worker_requests", "Requests from all routers.", "worker", "role")
    for worker in membership.workers():
        name, report = worker.info.id, worker.report
        for state in ("free", "cached", "in_use"):
            blocks.add_metric([name, state], getattr(report.blocks, state))
        if report.load.gpu_utilization is not None:
            gpu.add_metric([name], report.load.gpu_utilization)
        queued.add_metric([name, worker.info.role], report.load.queued_tokens)
        requests.add_metric([name, worker.info.role], len(report.jobs) + report.other_jobs)
    return [blocks, gpu, queued, requests]


def _tiers(membership: Membership) -> list[Metric]:
    labels = ("worker", "tier")
    used = gauge("tier_used_bytes", "As that worker, or host's cache, sees the tier.", *labels)
    budget = gauge("tier_budget_bytes", "The tier's budget.", *labels)
    events = total("tier_events", "Hits, misses, writes and faults.", *labels, "event")
    for (holder, tier), use in tier_uses(membership.workers()).items():
        used.add_metric([holder, tier], use.used)
        budget.add_metric([holder, tier], use.budget)
        for event, count in use.counters.items():
            events.add_metric([holder, tier, event], count)
    return [used, budget, events]
