"""Every wrap of vLLM, and the check that all we rely on still fits. Start at `install.py`."""
