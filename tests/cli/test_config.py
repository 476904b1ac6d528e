import codecs
import os
import socket
from unittest import mock

import pytest
from typer.testing import CliRunner

from kvfabric.base import settings
from kvfabric.base.errors import UsageError
from kvfabric.cli import serving
from kvfabric.cli.main import app
from kvfabric.launch import commands
from kvfabric.router.http.access import Access
from kvfabric.worker.options import WorkerOptions
from tests.support import kvfabric


@pytest.fixture
def deployment_from(tmp_path, monkeypatch):
    """What `up` would start."""

    class Stopped(Exception):
        pass

    def stop(cluster):
        raise Stopped(cluster.deployment)

    def deployment_from(content, *flags, **env):
        (path := tmp_path / "kvfabric.toml").write_bytes(content)
        result = CliRunner().invoke(app, ["up", "--config", str(path), *flags], env=env)
        if not isinstance(result.exception, Stopped):
            raise UsageError(f"{result.exception} {result.output}")
        return result.exception.args[0]

    monkeypatch.setattr(serving, "started", stop)
    monkeypatch.setattr(serving, "start_logging", lambda name: None)
    return deployment_from


def test_flags_override_variables_which_override_the_file(deployment_from):
    content = b'model = "m"\nprefill = 2\ndecode = 2\nport = 2\n'
    plan = deployment_from(content, "--port=4", KVFABRIC_PORT="3", KVFABRIC_DECODE="3")
    assert (plan.workers.options.model, plan.prefill, plan.decode, plan.port) == ("m", 2, 3, 4)


def test_each_pool_has_engine_arguments_of_its_own(deployment_from):
    content = b"""model = "m"
        engine = "vllm"
        engine-args = "--max-num-seqs 8"
        prefill-args = ["-tp", 4, "--hf-overrides", '{"a": 1}']
        decode-args = "-tp 8"
    """
    workers = deployment_from(content, "--decode-args", "-dp 2", "--", "--enforce-eager").workers
    assert workers.engine_arguments == ["--max-num-seqs", "8", "--enforce-eager"]
    prefill = ["-tp", "4", "--hf-overrides", '{"a": 1}']
    assert workers.pool_arguments == {"prefill": prefill, "decode": ["-dp", "2"]}


def test_the_name_of_the_weights_reaches_a_connector(deployment_from, monkeypatch):
    monkeypatch.setattr(commands, "_vllm_program", lambda: ["vllm"])
    plan = deployment_from(b'model = "m"', "--engine=vllm", "--weights-revision=4000")
    command = plan.workers.command("decode-0", "decode", "127.0.0.1:8001", "127.0.0.1")
    with mock.patch.dict(os.environ, command.environment):
        assert settings.read(WorkerOptions, "a connector", {})["weights_revision"] == "4000"


@pytest.mark.parametrize("size", ["2147483648", '"2GiB"', '"2 gib"', '"2048Mi"', "2_147_483_648"])
def test_a_file_saved_on_windows_and_any_spelling_of_a_size(deployment_from, tmp_path, size):
    text = f'model = "m"\r\n\r\nkv_memory = {size}\r\ndisk-cache = "kv"\r\nverify = true\r\n'
    options = deployment_from(codecs.BOM_UTF8 + text.encode()).workers.options
    assert (options.kv_memory, options.verify) == (2 << 30, True)
    assert options.cache.disk_cache == str(tmp_path / "kv")


def test_each_of_several_cache_folders_starts_at_the_files_folder(deployment_from, tmp_path):
    options = deployment_from(b'model = "m"\ndisk-cache = "a,./b,file:///c"').workers.options
    assert options.cache.disk_cache == f"{tmp_path}/a,{tmp_path}/b,file:///c"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"kv-memroy = 1", "unknown key 'kv-memroy'. Did you mean 'kv-memory'"),
        ('model = "m"'.encode("utf-16"), "not UTF-8. Save it as that"),
        ('model = "m"'.encode("utf-16-le"), "not valid TOML"),
        (b'# ours\rmodel = "m"\r', "not valid TOML"),
        (b"model = m", "not valid TOML.*line 1"),
        (b"decode-args = [[1]]", "decode-args must be text, or a list"),
        (b'model = "m"\ndecode-args = "-tp \'2"', "--decode-args cannot be split"),
        (b'model = "m"\nprefill-args = "-tp 2"', "only --engine vllm takes more arguments: -tp"),
        (b"model = [1]", "model must be text"),
        (b'model = "m"\ndecode = "many"', "--decode"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(deployment_from, content, cause):
    with pytest.raises(UsageError, match=cause):
        deployment_from(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('admin = "short"', "fewer than 16"),
        (f'admin = "{"k" * 16}"\n[tenants]\na = "{"k" * 16}"', "used twice"),
        ('admins = "x"', "unknown field `admins`"),
        ("", "no API key"),
        (f'metrics = "{"k" * 16}\\n."', "not printable ASCII"),
    ],
)
def test_a_wrong_file_of_keys_is_refused_without_showing_a_key(tmp_path, content, cause):
    (path := tmp_path / "keys.toml").write_text(content)
    with pytest.raises(UsageError, match=cause) as refusal:
        Access(str(path))
    assert "k" * 16 not in str(refusal.value)


@pytest.mark.parametrize("command", ["up", "router"])
def test_listening_beyond_loopback_needs_a_secret(command):
    done = kvfabric(command, "--model=m", "--host=192.0.2.1")  # an address that nobody has
    assert (done.returncode, "needs a cluster secret" in done.stderr) == (2, True)
    done = kvfabric(command, "--model=m", "--host=192.0.2.1", "--insecure")
    assert (done.returncode, "not an address of this machine" in done.stderr) == (2, True)


@pytest.mark.parametrize("template", ["chat.jinja", "./chat.jinja", "{{ messages }}"])
def test_a_chat_template_lies_beside_the_file_unless_it_is_text(
    deployment_from, tmp_path, template
):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    plan = deployment_from(f'model = "m"\nchat-template = "{template}"'.encode())
    assert plan.routing.template_text() == "{{ messages }}"


@pytest.mark.parametrize(
    "command", ["status", "scale --decode 1", "drain w", "cache list", "cache ingest ."]
)
def test_a_command_finds_the_router_of_the_file(tmp_path, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        (path := tmp_path / "kvfabric.toml").write_text(f'host = "0.0.0.0"\nport = {port}')
        result = CliRunner().invoke(app, [*command.split(), "--config", str(path)])
    assert f"no router answers at http://127.0.0.1:{port}" in str(result.exception)
