"""Replaying a trace through the scheduler, in simulated time."""
