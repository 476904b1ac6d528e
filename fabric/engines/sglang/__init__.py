"""A HiCache storage backend for SGLang. See docs/sglang.md."""
