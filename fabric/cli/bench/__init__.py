"""The flags and the tables of `kvfabric bench`. The benchmarks themselves are in `bench/`."""
