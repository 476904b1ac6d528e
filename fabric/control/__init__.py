"""Typed MessagePack messages over ZeroMQ.

Each protocol has a file of messages: `routing.py`, `handoff.py` and `ranks.py`. `frames.py` says
how they go on the wire, and `channel.py` has the sockets. Processes of different releases work
together, so a message may only gain fields with a default.
"""
