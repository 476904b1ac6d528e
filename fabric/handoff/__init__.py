"""This package moves a prompt's KV from one pool to another, under a lease.

Start at `agent.py`. The producer's side is `offer.py`, `producer.py` and `leases.py`. The
consumer's side is `load.py`, `consumer.py`, `remote_lease.py` and `streaming.py`.
"""
