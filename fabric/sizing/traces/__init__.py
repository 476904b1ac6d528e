"""Reading a trace or a log of requests, in any of five formats. Start at `reading.py`."""
