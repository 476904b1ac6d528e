"""How KV lies in memory, how it is named, and who holds each block."""
