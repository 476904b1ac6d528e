"""`kvfabric plan --trace` finds the fewest GPUs that serve a trace within its targets."""
