"""The client of the built-in engine, which takes token ids over ZeroMQ."""
