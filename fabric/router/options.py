"""What a router is started with, and checking it before anything slow happens."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.files import read_text
from kvfabric.base.sizes import MIB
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
    tokenizer: str | None = None
    revision: str | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ("builtin", "vllm"))
        check_choice("disaggregate", self.disaggregate, ("auto", "always"))
        policy_named(self.policy)  # raises for an unknown policy
        Access(self.api_keys)  # raises for a bad file of keys
        self.template_text()  # raises for a missing file
        folder = self.tokenizer
        if folder and folder.startswith(("/", ".")) and not os.path.isdir(folder):
            raise UsageError(f"cannot load the tokenizer {folder!r}: there is no such folder")

    def template_text(self) -> str | None:
        """Return the chat template. As in vLLM, `chat_template` is a file or the text itself."""
        given = self.chat_template
        if given is None:
            return None
        for path in (given, *_vllms_templates(given)):
            if os.path.isfile(path):
                return read_text(Path(path), MIB)
        if not any(character in given for character in "{}\n"):
            raise UsageError(f"--chat-template {given} is neither a file nor a Jinja template")
        return given

    def scheduler(self) -> Scheduler:
        """Make a scheduler with these settings."""
        return Scheduler(
            policy_named(self.policy),
            always_hand_off=self.disaggregate == "always",
            ttft_target=self.ttft_target,
        )


def _vllms_templates(name: str) -> list[str]:
    """Return where an installed vLLM would have a template of its own by this name."""
    spec = find_spec("vllm")
    folders = (spec and spec.submodule_search_locations) or []
    return [os.path.join(each, "transformers_utils", "chat_templates", name) for each in folders]
