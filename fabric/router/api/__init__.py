"""The API that clients call: its routes, bodies and answers. Start at `routes.py`."""
