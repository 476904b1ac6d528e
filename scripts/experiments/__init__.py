"""Experiments that print the figures of docs/performance.md that no `kvfabric bench` prints.

They build on the tests' fixtures, so they run from a checkout and are not installed. Most are run
by `scripts/measure NAME`, which finds them in each module's `MEASUREMENTS`.
"""
