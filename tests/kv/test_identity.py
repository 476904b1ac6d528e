"""The names that models have in keys."""

import hashlib
import json
import os
import shutil
import time

import pytest

from kvfabric.kv.identity import files as digests
from kvfabric.kv.identity import side_files
from kvfabric.kv.identity.weights import identity

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def make(folder, files):
    for name, content in ({"config.json": "{}"} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return str(folder)


def now():
    """Return a time that lies between the changes before and after, on a coarse clock too."""
    moment = time.time_ns()
    time.sleep(0.03)
    return moment


@pytest.fixture
def files_read(monkeypatch):
    names, file_digest = [], hashlib.file_digest

    def counted(file, algorithm):
        names.append(os.path.basename(file.name))
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    return names


def test_an_ordinary_folder_has_the_name_that_the_first_release_gave_it(tmp_path):
    index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})
    weights = {"a.safetensors": "a", "b.safetensors": "b", "training_args.bin": "t"}
    others = {"model.safetensors.index.json": index, "checkpoint-9/model.safetensors": "old"}
    each = b"".join(hashlib.sha256(text).digest() for text in (b"a", b"b", b"{}", b"t"))
    assert identity(make(tmp_path, weights | others)) == (
        "folder",
        hashlib.sha256(each).hexdigest(),
    )


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        ("model.safetensors", {}),
        ("model-rank-0-part-0.safetensors", {}),
        ("consolidated.00.pth", {}),
        ("llm/model.safetensors", {"training_args.bin": "t"}),
        ("tensors/1", {"a.bin": "a", "model.index.json": '{"weight_map": {"x": "tensors/1"}}'}),
    ],
)
def test_folders_are_equal_just_if_their_weights_are(tmp_path, weights, others):
    one, copy, other = (
        identity(make(tmp_path / name, others | {weights: content}))
        for name, content in (("one", "1"), ("copy", "1"), ("other", "2"))
    )
    assert one == copy != other


def test_every_part_of_a_split_gguf_counts(tmp_path):
    first, second = "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"
    make(tmp_path, {first: "1", second: "2"})
    before = identity(str(tmp_path / first))
    make(tmp_path, {"another.gguf": "3"})
    assert identity(str(tmp_path / first)) == before
    make(tmp_path, {second: "4"})
    assert identity(str(tmp_path / first)) != before


@pytest.mark.parametrize("files", [{}, {"adapter_model.safetensors": "a"}, None])
def test_unknown_weights_are_shared_only_under_the_users_name(tmp_path, files, caplog):
    model = "s3://bucket/tuned" if files is None else make(tmp_path, files)
    assert identity(model, named="1") == identity(model, named="1") != identity(model, named="2")
    assert not caplog.records
    assert identity(model) != identity(model)
    assert "KVFABRIC_WEIGHTS_REVISION" in caplog.records[0].message


def test_the_users_name_does_not_hide_content_that_is_known(tmp_path):
    one, other = (make(tmp_path / name, {"model.bin": name}) for name in "ab")
    assert len({identity(one), identity(one, named="1"), identity(other, named="1")}) == 3


def test_a_snapshot_has_its_hub_name_unless_it_was_edited(tmp_path):
    repository = tmp_path / "models--org--model"
    make(repository / "blobs", {"model.safetensors": "weights"})
    snapshot = repository / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(blob)
    assert identity(str(snapshot)) == ("org/model", COMMIT)
    (snapshot / "model.safetensors").unlink()
    (snapshot / "model.safetensors").write_text("tuned")
    assert identity(str(snapshot))[0] == "folder"


@pytest.mark.parametrize("change", ["written", "renamed", "linked"])
def test_a_folder_that_changed_while_it_loaded_is_not_shared(tmp_path, change, caplog):
    old, new = (make(tmp_path / name, {"model.bin": name}) for name in ("old", "new"))
    (link := tmp_path / "latest").symlink_to(old)
    loaded_ns = now()
    (link / "server.log").write_text("This is no change.")
    assert identity(str(link), loaded_ns=loaded_ns) == identity(old)
    if change == "written":
        make(link, {"model.bin": "new"})
    elif change == "renamed":
        shutil.rmtree(old)
        os.rename(new, old)
    else:
        link.unlink()
        link.symlink_to(new)
    assert identity(str(link), loaded_ns=loaded_ns)[1].startswith("unnamed-")
    assert "changed while it loaded" in caplog.text


def test_a_file_is_read_again_only_once_it_has_changed(tmp_path, files_read, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    model, weights = make(tmp_path, {"model.bin": "one"}), tmp_path / "model.bin"
    now()
    first = identity(model)
    assert (identity(model), files_read.count("model.bin")) == (first, 1)
    times = weights.stat()
    weights.write_text("two")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert identity(model) != first


def test_the_digest_of_a_file_just_written_is_not_remembered(tmp_path, files_read, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 3600 * 10**9)
    model = make(tmp_path, {"model.bin": "one"})
    assert (identity(model), files_read.count("model.bin")) == (identity(model), 1)
    assert files_read.count("model.bin") == 2


def test_a_broken_state_folder_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    model = make(tmp_path / "model", {"model.bin": "one"})
    expected, notes = identity(model), list((tmp_path / "state/kvfabric/digests").iterdir())
    for note in notes:
        note.write_text("[[1,")
    assert notes and identity(model) == expected
    monkeypatch.setenv("XDG_STATE_HOME", f"{model}/config.json")
    assert identity(model) == expected


CODE = {"config.json": '{"auto_map": {"AutoModel": "modeling.Model"}}', "modeling.py": "1"}


@pytest.mark.parametrize("file", ["modeling.py", "rope.py", "layers/attention/flash.py"])
def test_all_of_a_folders_remote_code_is_named(tmp_path, file):
    files = CODE | {"layers/__init__.py": ""}
    one, copy, other = (
        side_files.remote_code(make(tmp_path / name, files | {file: text}), None, None, None)
        for name, text in (("one", "1"), ("copy", "1"), ("other", "2"))
    )
    assert one == copy != other


def test_code_that_no_setting_names_or_that_a_commit_covers_leaves_keys_alone(tmp_path, hub):
    assert not side_files.remote_code(make(tmp_path / "a", {"train.py": ""}), None, None, None)
    commit = hub.publish("org/model", make(tmp_path / "b", CODE | {"quant_config.json": "{}"}))
    for model in ("org/model", f"{hub.folder}/models--org--model/snapshots/{commit}"):
        assert not side_files.remote_code(model, None, None, None)
        assert not side_files.quantizer(model, None)


def test_code_from_another_repository_or_revision_is_named_by_its_commit(tmp_path, hub):
    model = make(tmp_path / "a", {"config.json": '{"auto_map": {"A": "org/code--modeling.Model"}}'})
    for _ in range(2):
        commit = hub.publish("org/code", make(tmp_path / "code", CODE))
        assert side_files.remote_code(model, None, None, None) == commit
        assert side_files.remote_code("org/code", None, "main", None) == commit


def test_code_that_changed_while_it_loaded_is_not_shared(tmp_path, caplog):
    loaded_ns = now()
    model = make(tmp_path, CODE)
    assert len({side_files.remote_code(model, None, None, loaded_ns) for _ in range(2)}) == 2
    assert "modeling.py changed while" in caplog.text
