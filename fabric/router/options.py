"""What a router is started with, and checking it before anything slow happens."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.files import read_text
from kvfabric.base.settings import flag
from kvfabric.base.sizes import MIB
from kvfabric.router.http.access import Access
from kvfabric.router.rates import HOW_TO_GET_RATES, read_rates
from kvfabric.router.telemetry.line_writer import open_for_appending
from kvfabric.scheduler.policies import policy_named
from kvfabric.scheduler.speeds import Speeds

if TYPE_CHECKING:
    from kvfabric.scheduler.scheduler import Scheduler


class Siblings(NamedTuple):
    """Tells one of a router's `--processes` where it stands among them."""

    family: str
    """They all have this name, and no other router does."""
    number: int
    control_ports: list[int]

    def as_flag(self) -> str:
        """Write this for the process's command line."""
        return ",".join(map(str, [self.family, self.number, *self.control_ports]))

    @classmethod
    def from_flag(cls, text: str) -> Self:
        """Read what `as_flag` has written."""
        family, number, *ports = text.split(",")
        return cls(family, int(number), list(map(int, ports)))


@dataclass(frozen=True)
class RouterOptions:
    """The router's settings, named as their flags. Making one raises UsageError for a bad one."""

    engine: str = flag("builtin", "builtin or vllm.")
    policy: str = flag("cost", "cost, least-loaded, round-robin, or your own module:Class.")
    disaggregate: str = flag("always", "always, or auto: a decoder computes a short prompt itself.")
    ttft_target: float | None = flag(
        None, "Answer 429 if the first token would take more seconds.", least=1e-6
    )
    itl_target: float | None = flag(
        None, "Keep the seconds between tokens within this, or 429.", least=1e-6
    )
    rates: str | None = flag(None, "The workers' speeds, from --calibrate.", metavar="FILE")
    max_requests: int = flag(4096, "Answer 429 while this many are in progress.", least=1)
    max_memory: int = flag(
        768 * MIB, "For requests and remembered prompts; then 429.", is_size=True, least=MIB
    )
    api_keys: str | None = flag(None, "A TOML file of tenants' and admins' keys.", metavar="FILE")
    canonicalize: bool = flag(
        False, "Sort JSON keys, tools and documents, and even out whitespace."
    )
    tokenizer: str | None = flag(None, "A Hugging Face name or a folder. Default: the model's.")
    revision: str | None = flag(None, "A branch, tag or commit on the hub, as vLLM takes it.")
    chat_template: str | None = flag(None, "In place of the model's: a file, or Jinja text.")
    trust_remote_code: bool = flag(False, "Run the tokenizer's code from the model's repository.")
    otlp_traces_endpoint: str | None = flag(
        None, "Send OpenTelemetry spans there, by HTTP.", metavar="URL"
    )
    record_trace: str | None = flag(
        None, "Append each request's times, lengths and hashes.", metavar="FILE"
    )

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ("builtin", "vllm"))
        check_choice("disaggregate", self.disaggregate, ("auto", "always"))
        policy_named(self.policy)  # raises for an unknown policy
        Access(self.api_keys)  # raises for a bad file of keys
        self.template_text()  # raises for a missing file
        folder = self.tokenizer
        if folder and folder.startswith(("/", ".")) and not os.path.isdir(folder):
            raise UsageError(f"cannot load the tokenizer {folder!r}: there is no such folder")
        if self.otlp_traces_endpoint is not None:
            _check_tracing(self.otlp_traces_endpoint)
        if self.record_trace is not None:
            _check_recording(self.record_trace)
        if self.speeds is None and self.itl_target is not None:  # raises for a bad file too
            raise UsageError(f"--itl-target needs --rates FILE. {HOW_TO_GET_RATES}")
        if math.isnan(self.itl_target or 0) or math.isnan(self.ttft_target or 0):
            raise UsageError("--ttft-target and --itl-target take a number, not nan")

    @cached_property
    def speeds(self) -> Speeds | None:
        """The speeds in the file of rates, which is read once."""
        return None if self.rates is None else read_rates(Path(self.rates)).speeds

    def for_other_models(self) -> "RouterOptions":
        """Return these without the settings of the tokenizer, which are the first model's."""
        return replace(self, tokenizer=None, revision=None, chat_template=None)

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

    def scheduler(self) -> "Scheduler":
        """Make a scheduler with these settings."""
        from kvfabric.scheduler.scheduler import Scheduler  # Late, so that --help is quick.

        return Scheduler(
            policy_named(self.policy),
            always_hand_off=self.disaggregate == "always",
            ttft_target=self.ttft_target,
            itl_target=self.itl_target,
            speeds=self.speeds,
        )


def _check_tracing(endpoint: str) -> None:
    if not endpoint.startswith(("http://", "https://")):
        raise UsageError("--otlp-traces-endpoint takes a URL such as http://HOST:4318/v1/traces")
    try:
        import opentelemetry.exporter.otlp.proto.http.trace_exporter  # noqa: F401
    except ImportError:
        raise UsageError("--otlp-traces-endpoint needs kvfabric's extra `otel`") from None


def _check_recording(path: str) -> None:
    if path.endswith(".gz"):
        raise UsageError(f"--record-trace writes plain lines, so {path} must not end in .gz")
    try:
        os.close(open_for_appending(path))
    except OSError as error:
        raise UsageError(f"--record-trace cannot append to {path!r}: {error.strerror}") from None


def _vllms_templates(name: str) -> list[str]:
    """Return where an installed vLLM would have a template of its own by this name."""
    spec = find_spec("vllm")
    folders = (spec and spec.submodule_search_locations) or []
    return [os.path.join(each, "transformers_utils", "chat_templates", name) for each in folders]
