"""A KV-cache transfer fabric for LLM serving. The library API is `kvfabric.transports`."""
