"""What names vLLM's KV: the engine's scope, and a request's weights, adapter and media."""
