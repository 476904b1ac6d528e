"""`kvfabric cache`. Start at `commands.py`."""
