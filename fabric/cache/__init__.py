"""Keeping KV beyond the pool: tiers, codecs and sealing. See docs/cache.md."""

from kvfabric.cache.backends.tier import Tier, TierFull

__all__ = ["Tier", "TierFull"]
