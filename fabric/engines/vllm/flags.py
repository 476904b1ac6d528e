"""The one reader of `vllm serve`'s arguments. It needs no vLLM, which a launcher does not load."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from kvfabric.base.errors import UsageError, describe

_WITH_VALUE = (
    "--tensor-parallel-size -tp",
    "--pipeline-parallel-size -pp",
    "--prefill-context-parallel-size -pcp",
    "--data-parallel-size -dp",
    "--data-parallel-size-local -dpl",
    "--data-parallel-backend -dpb",
    "--distributed-executor-backend",
    "--nnodes -n",
    "--tokenizer",
    "--tokenizer-revision",
    "--revision",
    "--chat-template",
    "--config",
    "--host",
    "--port",
    "--uds",
    "--kv-transfer-config",
)
# With these, several servers share one data-parallel group.
_SPLIT_GROUP = (
    "--data-parallel-rank -dpn",
    "--data-parallel-start-rank -dpr",
    "--data-parallel-hybrid-lb -dph",
    "--data-parallel-external-lb -dpe",
    "--data-parallel-multi-port-external-lb -dpm",
)


class _Parser(argparse.ArgumentParser):
    """Knows only the flags that matter to us. As vLLM's does, it takes the last, and prefixes."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        for spellings in _WITH_VALUE:
            self.add_argument(*spellings.split())
        for spellings in _SPLIT_GROUP:
            self.add_argument(*spellings.split(), dest="split_group", nargs="?", const="")
        self.add_argument("--api-key", nargs="+")
        self.add_argument("--headless", action="store_true")
        self.add_argument(
            "--trust-remote-code", action=argparse.BooleanOptionalAction, default=False
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"in vLLM's arguments, {message}")


def read_flags(arguments: Sequence[str], *, with_file: bool = True) -> argparse.Namespace:
    """Read the arguments, over the YAML file that their `--config` names. Raises UsageError."""
    given, _ = _Parser().parse_known_args(list(map(_plainly, arguments)))
    if with_file and "--config" in arguments:  # vLLM ignores the spelling `--config=FILE`.
        return read_flags([*_in_file(given.config), *arguments], with_file=False)
    return given


def _plainly(word: str) -> str:
    """vLLM takes underscores for dashes in a flag, and a JSON value's fields after a dot."""
    flag, equals, value = word.partition("=")
    if not word.startswith("--"):
        return word
    return flag.partition(".")[0].replace("_", "-") + equals + value


def _in_file(path: str) -> list[str]:
    try:
        values = dict(yaml.safe_load(Path(path).read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read vLLM's --config {path}: {describe(error)}") from None
    words = []
    for key, value in values.items():
        if value is True:
            words.append(f"--{key}")
        elif isinstance(value, list) and value:
            words += [f"--{key}", *map(str, value)]
        elif value is not False and value not in (None, []):
            words.append(f"--{key}={value}")
    return words
