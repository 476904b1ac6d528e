"""The benchmarks of `kvfabric bench`. `bench trace` only simulates, and is in `kvfabric.sizing`."""
