import sys

from bench.experiments import cache, grids, links, load, placement, tiers

MEASUREMENTS = {
    each.__name__: each
    for module in (links, grids, placement, cache, tiers, load)
    for each in module.MEASUREMENTS
}

if __name__ == "__main__":
    if not sys.argv[1:] or not MEASUREMENTS.keys() >= set(sys.argv[1:]):
        sys.exit(f"Name one or more of: {', '.join(MEASUREMENTS)}")
    for name in sys.argv[1:]:
        print(f"{name}:", flush=True)
        MEASUREMENTS[name]()
