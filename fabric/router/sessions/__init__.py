"""What the router keeps between the turns of a session, so that a turn costs what it adds.

`turns.py` remembers prompts, as the `Prefixes` of their `PagedTokens`. `retention.py` reads how
long a client wants its KV kept.
"""
