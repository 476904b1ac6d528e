"""The router takes OpenAI requests, and has prefill and decode workers answer them.

A request goes from `http.openai` to `flow`, which asks `dispatch` for workers and runs each attempt
through one of the `clients`. `membership` knows which workers there are, and `admin` shows and
controls the cluster. Unless its docstring says otherwise, an object belongs to the event loop.
"""
