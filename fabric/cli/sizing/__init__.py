"""The flags and tables of `kvfabric plan` and `kvfabric bench trace`."""
