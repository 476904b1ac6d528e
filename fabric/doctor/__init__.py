"""What `kvfabric doctor` finds out about this host.

`lanes.py` tries each lane, `gpudirect.py` checks what RDMA needs, and `bundle.py` describes the
host for a bug report.
"""
