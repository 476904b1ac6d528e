"""What every engine shares. Start at `kv_worker.py`.

`request.py` decides where a prompt's KV comes from, and `adapter.py` says what an engine provides.
"""
