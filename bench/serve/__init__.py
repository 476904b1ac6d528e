"""`kvfabric bench serve` sends a workload to a live endpoint, and reports what clients saw."""
