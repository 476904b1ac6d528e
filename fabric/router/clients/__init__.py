"""The two ways to reach an engine, behind the protocol in `protocol.py`."""
