"""Reading a model's `config.json` as it is written, whether or not transformers knows the model."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_text
from kvfabric.base.huggingface import loading
from kvfabric.sizing.models.config import Config

# NVIDIA's ModelOpt may describe the quantization in a file of its own, which vLLM then reads.
_MODELOPT_FILE = "hf_quant_config.json"


def read_config(model: str) -> Config:
    """Read the configuration of a hub name, a folder or a file. No code of the model's is run."""
    path = _path_of(model)
    content = _read_object(path)
    modelopt = path.with_name(_MODELOPT_FILE)
    if content.get("quantization_config") is None and modelopt.is_file():
        content["quantization_config"] = _read_object(modelopt)
    return Config(model, content)


def _path_of(model: str) -> Path:
    if os.path.isfile(model):
        return Path(model)
    if os.path.isdir(model):
        return Path(model, "config.json")
    with loading(model, "configuration"):
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        path = Path(hf_hub_download(model, "config.json"))
        commit = path.parent.name
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(model, _MODELOPT_FILE, revision=commit)  # it lands beside the other
        return path


def _read_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return content


def _number(text: str) -> int | float:
    """Read 4.0 as 4, because JSON has one type of number and some writers add the point."""
    number = float(text)
    return int(number) if number.is_integer() else number
