"""The router's own fast HTTP, which knows nothing of KV.

`server.py` accepts connections, `app.py` finds each request's route, and `access.py` admits its
caller. `client.py` calls the engines.
"""
