"""The cache as a process of its own, which a host's engines share, and as a lender to other hosts.

A worker gets its cache from `opening.py`: `embedded.py`, or `attached.py` if `meeting.py` finds a
service. That is `server.py`, with a `session.py` for each engine. They speak `messages.py` through
`calls.py`. A search and its load are the same from another host: see `searches.py` and `peers.py`.
"""
