"""One tier, kept within its budget.

Start with `store.py`, which reads, writes and evicts entries, and blocks. It ranks them in the
SQLite `index.py`, where `retention.py` marks those that go last, and agrees with other hosts
through `records.py` and `scan.py`. An event loop uses a store through `runner.py`, which tells the
routers of the part in `hot.py`. `host_store.py` is the one tier that needs no threads for that.
`opening.py` makes the stores that the settings name.
"""
