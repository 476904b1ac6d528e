"""How large a model's KV is, and how many GPUs some traffic needs. Serving never imports this.

`models/` reads a model's configuration, and `traces/` reads traffic. `simulator.py` runs a trace
through the real scheduler in simulated time. On it build `replay.py`, for `kvfabric bench trace`,
and `answer.py` with `search.py`, for `kvfabric plan --trace`. `prompt.py` is `plan` without one.
"""
