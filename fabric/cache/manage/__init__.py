"""A worker's side of the controller: lookup, pin, move, clear and the rest.

Start with `actions.py`. It sees the engine's `pool.py` and each tier through `views.py`, fills
tiers by `copying.py`, and leaves pins to `pins.py`. `direct.py` does without a worker.
"""
