"""vLLM's KV cache: its groups, how their bytes lie, holding its blocks, and listing them."""
