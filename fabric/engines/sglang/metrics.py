"""The tiers' metrics at SGLang's `/metrics`, under the names that kvfabric's router gives them."""

import asyncio
from collections import Counter as Tally
from typing import Any

from prometheus_client import Counter, Gauge

from kvfabric.cache.cache import TierStack

PERIOD_S = 1.0


async def publish(tiers: TierStack, config: Any) -> None:
    """Keep one rank's metrics up to date, until cancelled.

    They belong to no registry. SGLang gathers those of all its processes from files.
    """
    worker = f"dp{config.dp_rank}-pp{config.pp_rank}-tp{config.tp_rank}"
    labels = ["worker", "tier"]
    used, budget = (
        Gauge(
            f"kvfabric_tier_{name}_bytes",
            text,
            labels,
            registry=None,
            multiprocess_mode="mostrecent",
        )
        for name, text in [
            ("used", "As that rank sees the tier."),
            ("budget", "The tier's budget."),
        ]
    )
    events = Counter(
        "kvfabric_tier_events",
        "Hits, misses, writes and faults.",
        [*labels, "event"],
        registry=None,
    )
    published: Tally[tuple[str, str]] = Tally()
    while True:
        for tier, use in tiers.use().items():
            used.labels(worker, tier).set(use.used)
            budget.labels(worker, tier).set(use.budget)
            for event, count in use.counters.items():
                events.labels(worker, tier, event).inc(count - published[tier, event])
                published[tier, event] = count
        await asyncio.sleep(PERIOD_S)
