"""The transfers' metrics at SGLang's `/metrics`, named as kvfabric's router names them."""

import threading
import time
from collections import defaultdict

from prometheus_client import Counter

from kvfabric.transports import TransferEngine

PERIOD_S = 1.0


class Metrics:
    """Copies an engine's totals on a thread of its own, since no Python runs when KV arrives.

    The counters belong to no registry. SGLang adds up those of all its ranks from files.
    """

    def __init__(self, engine: TransferEngine) -> None:
        labels = ["direction", "transport", "lane"]
        self._counters = [
            Counter(f"kvfabric_transfer_{unit}", text, labels, registry=None)
            for unit, text in [("bytes", "KV moved to decoders."), ("seconds", "Time moving it.")]
        ]
        self.failures = Counter("kvfabric_transfer_failures", "Writes that failed.", registry=None)
        name = "kvfabric-metrics"
        threading.Thread(target=self._publish, args=[engine], name=name, daemon=True).start()

    def _publish(self, engine: TransferEngine) -> None:
        published: defaultdict[object, float] = defaultdict(float)
        while True:
            time.sleep(PERIOD_S)
            for each in engine.totals():
                for counter, total in zip(self._counters, (each.bytes, each.seconds), strict=True):
                    series = counter.labels(each.direction, each.transport, each.lane)
                    series.inc(total - published[series])
                    published[series] = total
