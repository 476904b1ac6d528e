"""What operators use to see and control a cluster.

Start at `routes.py`, or at `controller.py` for `/cache/*`. `client.py` calls these routes.
"""
