"""The flags that give the router the tokenizer of its workers."""

import json
import shutil

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.launch.vllm_servers import share_tokenizer
from kvfabric.router.options import RouterOptions
from kvfabric.router.server import _load_tokenizer

HI = [{"role": "user", "content": "Hi"}]
OWN_CODE = """
from transformers import PreTrainedTokenizerFast

class Shouting(PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return super().encode(text.upper(), **options)
"""


def test_up_gives_the_routers_flags_to_vllm():
    options = RouterOptions("vllm", tokenizer="t", chat_template="{{ 1 }}", trust_remote_code=True)
    assert share_tokenizer(options, ["-tp", "2"]) == (
        options,
        ["--tokenizer=t", "--chat-template={{ 1 }}", "--trust-remote-code", "-tp", "2"],
    )


def test_up_gives_vllms_flags_to_the_router():
    arguments = "--tokenizer-mode hf --revision=r -tp 2 --trust_remote_code --chat_template {}"
    options, passed = share_tokenizer(RouterOptions("vllm"), arguments.split())
    assert options == RouterOptions(
        "vllm", revision="r", chat_template="{}", trust_remote_code=True
    )
    assert passed == arguments.split()
    assert share_tokenizer(options, ["--tokenizer-revision", "t"])[0].revision == "t"


def test_wrong_flags_are_refused_before_anything_loads():
    with pytest.raises(UsageError, match="--revision is a for the router, but b for vLLM"):
        share_tokenizer(RouterOptions("vllm", revision="a"), ["--revision", "b"])
    with pytest.raises(UsageError, match="--revision needs --engine vllm"):
        share_tokenizer(RouterOptions(revision="a"), [])
    with pytest.raises(UsageError, match="neither a file nor a Jinja template"):
        RouterOptions(chat_template="missing.jinja")
    with pytest.raises(UsageError, match="no such folder"):
        RouterOptions(tokenizer="./missing")


async def test_the_router_uses_the_given_tokenizer_and_template(tiny_model, tmp_path):
    (tmp_path / "template.jinja").write_text("<{{ messages[0].content }}>")
    options = RouterOptions(tokenizer=tiny_model, chat_template=str(tmp_path / "template.jinja"))
    tokenizer = _load_tokenizer("a name that is only served", options)
    assert tokenizer.decode(await tokenizer.encode(HI, 100)) == "<Hi>"


async def test_a_tokenizers_own_code_runs_only_if_trusted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    folder = tmp_path / "model"
    folder.mkdir()
    shutil.copy(f"{tiny_model}/tokenizer.json", folder)
    (folder / "own.py").write_text(OWN_CODE)
    config = {"tokenizer_class": "Shouting", "auto_map": {"AutoTokenizer": [None, "own.Shouting"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="start the router with --trust-remote-code"):
        _load_tokenizer(str(folder), RouterOptions())
    tokenizer = _load_tokenizer(str(folder), RouterOptions(trust_remote_code=True))
    assert tokenizer.decode(await tokenizer.encode("hi", 100)) == "HI"


def test_the_router_gets_the_tokenizer_that_vllms_own_file_names(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text(
        "tokenizer: theirs\nchat_template: '{{ 1 }}'\ntrust-remote-code: true\nport: 1"
    )
    arguments = ["--config", str(path)]
    options, passed = share_tokenizer(RouterOptions("vllm"), arguments)
    assert (options.tokenizer, options.chat_template) == ("theirs", "{{ 1 }}")
    assert options.trust_remote_code and passed == arguments
    options, passed = share_tokenizer(RouterOptions("vllm", tokenizer="ours"), arguments)
    assert (options.tokenizer, passed[0]) == ("ours", "--tokenizer=ours")


@pytest.mark.parametrize("arguments", ["--config {} --no-trust-remote-code", "--config={}"])
def test_the_router_trusts_no_code_that_vllm_would_not(tmp_path, arguments):
    (path := tmp_path / "vllm.yaml").write_text("trust-remote-code: true")
    options, _ = share_tokenizer(RouterOptions("vllm"), arguments.format(path).split())
    assert options.trust_remote_code is False
