"""Which weights have computed some KV, by one rule for every engine. See docs/identity.md.

`weights.py` names those that an engine starts with, and `updates.py` those that it gets later.
"""
