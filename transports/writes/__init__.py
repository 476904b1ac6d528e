"""Writes by address, for engines that were built around RDMA writes. Start at `engine.py`."""
