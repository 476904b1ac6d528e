"""The tiers as vLLM's KV events, for routers that are not ours. Start at `tiers.py`."""
