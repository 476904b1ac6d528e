"""A HiCache storage backend for SGLang. See docs/cache.md."""
