"""`kvfabric bench transfer`: every contender moves the same pages, in processes of its own."""
