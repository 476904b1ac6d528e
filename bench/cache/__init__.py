"""`kvfabric bench cache`: each tier's speed beside its limit."""
