"""This package holds the benchmarks behind `kvfabric bench`, and `kvfabric doctor`."""
