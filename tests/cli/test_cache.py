"""What `kvfabric cache` does before it asks a router, and how it shows pins."""

import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvfabric.base.errors import UsageError
from kvfabric.cli.cache.commands import app
from kvfabric.cli.cache.documents import find_documents
from kvfabric.cli.cache.table import print_pins

PIN = {"worker": None, "tier": "disk", "name": "manual", "tokens": 512, "expires": None}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("pin --prompt-file a --prompt-file b", "kvfabric cache ingest"),
        ("lookup --request a --request=b", "--request is given 2 times"),
        ("unpin --name a --name b", "--name is given 2 times"),
        ("clear --tenant a --tenant b", "--tenant is given 2 times"),
        ("explain --prompt a --other-prompt b --other-request c", "only one of"),
        ("explain --prompt a --request-id b", "only one of"),
        ("clear --request body.json", "neither a prompt nor messages"),
        ("ingest body.json --ttl 1h", "needs --pin"),
        ("ingest nowhere", "no file or folder nowhere"),
    ],
)
def test_wrong_use_is_refused_with_its_cause(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvfabric.router.admin.client.RouterClient.ask", None)
    Path("body.json").write_text('{"model": "m", "all": true}')
    with pytest.raises(UsageError, match=cause):
        CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


def test_each_file_is_found_once_and_has_a_name_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deep = "x" * 200 + "/" + "y" * 200
    for name in ("a/doc", "b/doc", "a/.git/config", f"a/{deep}/doc", f"b/{deep}/doc", "b/\udcff"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text")
    found = find_documents([Path("a"), tmp_path / "b", Path("b/../a/doc")])
    names = [document.name for document in found]
    assert [name for name in names if len(name) < 256] == ["a/doc", "b/doc", "b/\\xff"]
    assert (len(set(names)), max(map(len, names))) == (5, 256)


def test_what_is_no_file_is_reported_and_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    loop, pipe = find_documents([tmp_path])
    assert "link to a folder" in loop.problem and "not an ordinary file" in pipe.problem


def test_pins_show_what_is_held_and_what_was_replaced(capsys):
    print_pins([PIN])
    assert capsys.readouterr().out.split()[:5] == ["worker", "tier", "name", "tokens", "(shared)"]
    print_pins([PIN | {"held_tokens": 0, "replaced": True}])
    heads, row, *notes = capsys.readouterr().out.splitlines()
    assert "held tokens" in heads and row.split()[-3:] == ["yes", "512", "0"]
    assert notes == [
        "The pin 'manual' replaced an earlier one of that name.",
        "The pin 'manual' has only 0 of its 512 tokens in the disk.",
    ]
