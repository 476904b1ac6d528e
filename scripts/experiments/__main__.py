"""The program behind `scripts/measure`."""

import subprocess
import sys

from scripts.experiments import (
    cache,
    gets,
    grids,
    links,
    load,
    more_memory,
    placement,
    service,
    tiers,
)


def agents() -> None:
    """Run agents.py in vLLM's environment. `scripts/measure agents` also makes that."""
    subprocess.run(["scripts/test-vllm", "--agents"], check=True)


MEASUREMENTS = {
    each.__name__: each
    for module in (links, gets, grids, placement, cache, service, tiers, load, more_memory)
    for each in module.MEASUREMENTS
} | {"agents": agents}


def main(names: list[str]) -> None:
    """Run the named experiments in order."""
    if not names or any(name not in MEASUREMENTS for name in names):
        sys.exit(f"Name one or more of: {', '.join(MEASUREMENTS)}")
    for name in names:
        print(f"{name}:", flush=True)
        MEASUREMENTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
