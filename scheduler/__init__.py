"""Decides placement and eviction. It is pure: no I/O, clock or torch. See docs/scheduling.md."""

from kvfabric.scheduler.placement import Placement, Policy, Request, Worker

__all__ = ["Placement", "Policy", "Request", "Worker"]
