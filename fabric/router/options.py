"""What a router is started with, and checking it before anything slow happens."""

from dataclasses import dataclass

from kvfabric.base.errors import check_choice
from kvfabric.router.http.access import Access
from kvfabric.scheduler.policies import policy_named
from kvfabric.scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class RouterOptions:
    """The router's settings, named as their flags. Making one raises UsageError for a bad one."""

    engine: str = "builtin"
    policy: str = "cost"
    disaggregate: str = "always"
    ttft_target: float | None = None
    max_requests: int = 4096
    api_keys: str | None = None
    canonicalize: bool = False

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ("builtin", "vllm"))
        check_choice("disaggregate", self.disaggregate, ("auto", "always"))
        policy_named(self.policy)  # raises for an unknown policy
        Access(self.api_keys)  # raises for a bad file of keys

    def scheduler(self) -> Scheduler:
        """Make a scheduler with these settings."""
        return Scheduler(
            policy_named(self.policy),
            always_hand_off=self.disaggregate == "always",
            ttft_target=self.ttft_target,
        )
