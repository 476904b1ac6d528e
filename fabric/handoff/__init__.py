"""Moving a prompt's KV from one pool to another, under a lease.

Start at `agent.py`. The producer's side is `offer.py` and `producer.py`, the consumer's is
`load.py`, `consumer.py` and `streaming.py`, and `leases.py` is the protocol between them.
"""
