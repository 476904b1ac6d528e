"""The router takes OpenAI requests, and has prefill and decode workers answer them.

A request goes from `http.openai` to `flow`, which asks `dispatch` for workers and runs each attempt
through one of the `clients`. `membership` hears from the workers, a `cluster` holds those of one
model, and `admin` shows and controls them. Unless its docstring says otherwise, an object belongs
to the event loop.
"""
