"""The built-in tiers: host memory, a folder on a disk, Redis and S3."""
