"""The router takes OpenAI requests, and has prefill and decode workers answer them.

`server.py` makes the parts. A request goes from `api/routes.py` to `flow.py`, which asks
`placement.py` for workers and runs each attempt through one of the `engines/`. Unless its docstring
says otherwise, an object belongs to the event loop.
"""
