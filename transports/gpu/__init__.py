"""Reaching GPU memory: by a copy kernel, by CUDA IPC, and by staging on the host."""
