import json

import pytest

from tests.support import kvfabric

MANUAL = "Turn the wheel.\r\n\r\nThen pull the [bold]lever. " * 5
NOTES = "Mind the gap.\n\n" * 10


def ingest(cluster, *arguments, tenant="admin"):
    environment = {"KVFABRIC_API_KEY": cluster.key}
    arguments += ("--tenant", tenant) if tenant else ()
    return kvfabric("cache", "ingest", *arguments, "--url", cluster.url, env=environment)


def cached_in_chat(cluster, system):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "How?"}]
    answer = cluster.openai.chat.completions.create(
        model=cluster.model, messages=messages, max_tokens=1
    )
    cluster.wait_until_idle()
    return answer.usage.prompt_tokens_details.cached_tokens


def test_a_folder_is_pinned_for_chats_despite_its_bad_files_and_only_once(cluster, tmp_path):
    files = {
        "a/[red]doc.txt": MANUAL.encode("utf-8-sig"),
        "b/[red]doc.txt": NOTES.encode(),
        "binary": b"ELF\0\0" * 50,
        "empty": b"\n",
        "latin": "café".encode("latin-1"),
        "long": b"word " * 300,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    done = ingest(cluster, tmp_path / "missing", tmp_path, "--as-system", "--pin")
    assert done.returncode == 1
    causes = ("No such file", "is binary", "is empty", "not UTF-8", "too long")
    for cause, line in zip(causes, done.stderr.splitlines(), strict=True):
        assert cause in line
    assert "a/[red]doc.txt: 192 of 245 tokens are pinned in the disk tier" in done.stdout
    assert done.stdout.endswith("2 ingested, 0 already cached, 5 failed.\n")
    names = {pin["name"] for pin in cluster.cache.list()["pins"]}
    assert names == {str(tmp_path / folder / "[red]doc.txt") for folder in "ab"}

    cluster.cache.clear(all=True)
    assert (cached_in_chat(cluster, MANUAL), cached_in_chat(cluster, NOTES)) == (192, 128)
    again = ingest(cluster, tmp_path / "a", tmp_path / "b", "--as-system", "--pin", "--json")
    assert again.returncode == 0
    assert [row["status"] for row in json.loads(again.stdout)["files"]] == ["skipped"] * 2


def test_what_is_wrong_for_every_file_is_said_once(cluster):
    done = ingest(cluster, __file__, "--tier", "tape")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no tier 'tape'" in done.stderr


@pytest.mark.parametrize(("tier", "tokens"), [("pool", 144), ("host", 128), ("redis", 128)])
def test_a_prompt_is_ingested_into_a_tier_unless_it_is_there(cluster, tier, tokens):
    answers = [cluster.cache.ingest(NOTES, tier=tier) for _ in range(2)]
    assert [answer["skipped"] for answer in answers] == [False, True]
    assert cluster.cache.lookup(NOTES, tier=tier)["cached_tokens"] == tokens
    assert cluster.cache.list()["pins"] == []


def test_a_changed_document_replaces_its_pin_on_the_worker_that_has_it(cluster):
    cluster.cache.ingest(NOTES, pin=True, name="doc", tier="host", worker="prefill-1")
    cluster.cache.ingest(MANUAL, pin=True, name="doc", tier="host")
    (pin,) = cluster.cache.list()["pins"]
    assert (pin["worker"], pin["tokens"]) == ("prefill-1", 192)


def test_a_chat_hits_its_system_message_wherever_the_last_block_ends(cluster):
    system = "s" * 50  # with the generation prompt in place of "user: ", the fourth block differs
    cluster.cache.pin(system, as_system=True, tier="disk")
    assert cached_in_chat(cluster, system) == 64


@pytest.mark.parametrize(
    ("tenant", "cause"), [(None, "Name the tenant"), ("alcie", "no tenant 'alcie'")]
)
def test_warming_for_nobody_is_refused(cluster, tmp_path, tenant, cause):
    (tmp_path / "notes").write_text(NOTES)
    done = ingest(cluster, tmp_path / "notes", "--pin", tenant=tenant)
    assert done.returncode == 2 and cause in done.stderr and "admin, alice" in done.stderr
    actions = ("lookup", "list", "explain", "compress", "move", "unpin", "clear") if tenant else ()
    for action in ("pin", "ingest", *actions):
        response = cluster.http.post(f"/cache/{action}", json={"prompt": NOTES, "tenant": tenant})
        assert response.status_code == 400 and cause in response.text
    assert cluster.cache.list() == {"entries": [], "pins": []}
