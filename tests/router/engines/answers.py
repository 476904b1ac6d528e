"""Reading what the router answered and counted."""

import json

from prometheus_client.parser import text_string_to_metric_families


def chunks_of(response):
    lines = response.text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


async def metric(router, name, **labels):
    families = text_string_to_metric_families((await router.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    samples = [sample for sample in samples if labels.items() <= sample.labels.items()]
    return sum(sample.value for sample in samples if sample.name == f"kvfabric_{name}")
