"""`kvfabric bench trace` replays a trace through the scheduler, in simulated time."""
