"""The `vllm serve` around an engine: its routers' jobs, its health, its sleep and its metrics."""
