"""Decides where a request runs. Pure: no I/O, no clock and no torch."""
