"""Keeping KV beyond the pool. docs/cache.md describes it, and how to write a `Tier`.

The data path lies here: start with `cache.py`, then `save.py` and `load.py`. KV goes through the
`slab.py`, which an engine's `ranks.py` map. Each tier is a `store/` on one of the `backends/`, and
holds entries in one `format/`. `manage/` is the controller's side.
"""

from kvfabric.cache.backends.tier import Room, Tier, TierFull

__all__ = ["Room", "Tier", "TierFull"]
