"""The router's view of its workers.

`membership.py` hears from them, a `Cluster` holds those of one model, and a `Member` is one.
"""
