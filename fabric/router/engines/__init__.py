"""The router's clients of the two kinds of engine, behind the protocol in `protocol.py`."""
