"""The tiers, for an engine that keeps its pages in host memory and names them by its own hashes."""
