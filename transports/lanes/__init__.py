"""The built-in transports. Each offers one or more lanes, such as `ucx:rdma`."""
