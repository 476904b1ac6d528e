"""A tier in an S3 bucket."""

from kvfabric.cache.tier import Tier

S3Tier = Tier
