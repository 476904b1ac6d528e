"""status."""

from kvfabric.cli import options
from kvfabric.cli.output import new_table, out, print_json, print_table, printable


def status(url: options.Url = options.DEFAULT_URL, as_json: options.Json = False) -> None:
    """Show a running cluster's workers and their blocks."""
    from kvfabric.router.client import fetch_status

    cluster = fetch_status(url)
    if as_json:
        return print_json(cluster)
    out.print(f"{cluster['model']}; workers join at {cluster['router']}", soft_wrap=True)
    table = new_table(["worker", "role"], ["pid", "requests", "blocks", "free", "cached", "in use"])
    for worker in cluster["workers"]:
        blocks = [worker["blocks"][name] for name in ("total", "free", "cached", "in_use")]
        numbers = map(str, [worker["pid"], worker["requests"], *blocks])
        table.add_row(printable(worker["id"]), worker["role"], *numbers)
    print_table(table)
