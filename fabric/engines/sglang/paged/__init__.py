"""The tiers, for an engine that keeps its pages in host memory and names them by its own hashes.

Start with `cache.py`. `runs.py` makes entries of pages, and `planes.py` says where their bytes lie.
"""
