"""Why a prompt missed the cache, as told from what the routers have served.

`history.py` remembers the blocks, `tracker.py` gives each receipt its `miss`, and `explain.py` puts
a finding into words. `forecast.py` tells which misses more host memory would have spared.
"""
