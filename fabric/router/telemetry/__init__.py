"""What the router tells of its traffic: metrics, spans, and the recorded trace.

Start at `metrics.py`, `tracing.py` or `recording.py`.
"""
