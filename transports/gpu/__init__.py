"""GPU memory: the copy kernel, CUDA IPC, and staging through pinned host memory."""
