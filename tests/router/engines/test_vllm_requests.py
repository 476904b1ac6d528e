"""What reaches a vLLM server of a client's request, however the client has spelled it."""

import asyncio
import json
from typing import NamedTuple

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvfabric.base.sizes import MIB
from kvfabric.control.records import Receipt
from kvfabric.control.routing import SALT_IN_XARGS, Loaded, Prompt
from kvfabric.router.api.routes import _FORWARDED_PATHS, _GENERATING_PATHS
from kvfabric.router.api.schema import AUDIO_PATHS
from kvfabric.router.http.callers import derived_admin_key
from tests.router.engines.answers import metric
from tests.support import until

KEY = "the key of the tenant"
SALT = Prompt([], None, "acme").folded_salt()
JSON_PATHS = [path for path in (*_GENERATING_PATHS, *_FORWARDED_PATHS) if path not in AUDIO_PATHS]
AUDIO = {"file": ("a b.wav", b"RIFF\r\n--\r\n\r\n\xff\x00", "audio/wav")}
HI = [{"role": "user", "content": "Hi"}]
USAGE = {"prompt_tokens": 4, "completion_tokens": 2}


class Seen(NamedTuple):
    worker: str
    path: str
    headers: object
    fields: dict


@pytest.fixture
async def vllm():
    """A server for all workers, each under its name. Those that are `frozen` never answer."""

    async def handle(request):
        is_form = request.content_type == "multipart/form-data"
        fields = dict(await request.post()) if is_form else await request.json()
        if is_form:
            fields["file"] = fields["file"].file.read()
        worker, path = request.match_info["worker"], "/" + request.match_info["path"]
        if path.endswith("/render"):
            server.rendered.append(Seen(worker, path, request.headers, fields))
            return web.json_response({"token_ids": list(range(64))})
        server.seen.append(Seen(worker, path, request.headers, fields))
        if worker in server.frozen:
            await thawed.wait()
        return server.answer()

    async def fetch(request):
        return server.answer()

    thawed = asyncio.Event()
    app = web.Application(client_max_size=64 * MIB)
    app.router.add_post("/{worker}/{path:.*}", handle)
    app.router.add_get("/{worker}/v1/responses/{id}", fetch)
    async with Server(app, host="127.0.0.1") as server:
        server.seen, server.rendered, server.frozen = [], [], set()
        server.answer = lambda: web.json_response({"usage": USAGE})
        yield server
        thawed.set()


@pytest.fixture
async def start(join, vllm):
    """A function that joins workers, which send a receipt for each job."""
    tasks = []

    async def send_receipts(worker):
        while True:
            worker.send(Loaded((await worker.next_job()).job, Receipt(decode=worker.info.id)))

    async def start(*names):
        workers = []
        for name in names:
            workers += await join(name, url=f"http://127.0.0.1:{vllm.port}/{name}")
            tasks.append(asyncio.create_task(send_receipts(workers[-1])))
        return workers

    yield start
    for task in tasks:
        task.cancel()


@pytest.fixture
async def tenant(router_with, start, tmp_path):
    """A client that has a tenant's key, before one worker."""
    (tmp_path / "keys.toml").write_text(f'[tenants]\nacme = "{KEY}"')
    await start("both-0")
    return await router_with({"x-api-key": KEY}, api_keys=str(tmp_path / "keys.toml"))


def spellings(text):
    for content_type in (
        "application/json",
        "application/json; multipart",
        "Application/JSON; charset=utf-16",
        "multipart/form-data; boundary=x",
        "application/x-www-form-urlencoded",
    ):
        yield {"content": text, "headers": {"content-type": content_type}}
    yield {"content": text.encode("utf-8-sig")}


@pytest.mark.parametrize("path", JSON_PATHS)
async def test_no_spelling_reaches_an_engine_unsalted(tenant, vllm, path):
    for spelling in spellings('{"cache_salt": "mine", "input": "x", "cache\\u005fsalt": null}'):
        assert (await tenant.post(path, **spelling)).status_code == 200
        seen = vllm.seen.pop()
        assert (seen.path, seen.fields["cache_salt"]) == (path, SALT)
        assert seen.headers["content-type"] == "application/json"


@pytest.mark.parametrize("path", JSON_PATHS)
async def test_no_spelling_carries_a_clients_transfer_params(tenant, vllm, path):
    for text in (
        '{"kv_transfer_params": null, "kv_transfer\\u005fparams": {"do_remote_prefill": true}}',
        '{"vllm_xargs": {"kv_transfer_params": "x"}}',
    ):
        for spelling in spellings(text):
            response = await tenant.post(path, **spelling)
            assert response.json()["error"]["param"] == "kv_transfer_params"
    assert vllm.seen == []


async def test_a_salt_means_the_same_on_every_route(tenant, vllm):
    for path in ("/v1/completions", "/v1/embeddings"):
        await tenant.post(path, json={"cache_salt": "s"})
        assert vllm.seen.pop().fields["cache_salt"] == Prompt([], "s", "acme").folded_salt()
        for salt in (5, ["s"], ""):
            refusal = await tenant.post(path, json={"cache_salt": salt})
            assert refusal.json()["error"]["param"] == "cache_salt"


async def test_an_engine_gets_only_the_routers_own_paths(tenant, vllm):
    for path in ("/v1/chat/completions/batch", "/invocations", "//tokenize", "/tokenize%2f..%2fx"):
        assert (await tenant.post(f"{tenant.base_url}{path}", json={})).status_code == 404
    assert vllm.seen == []
    await tenant.post("/v1/embeddings/", json={}, follow_redirects=True)
    await tenant.post("/v1/%65mbeddings?cache_salt=x", json={})
    await tenant.post("/v1/embeddings", json={}, headers={"host": "router/sleep?"})
    reached = [(seen.path, seen.fields["cache_salt"]) for seen in vllm.seen]
    assert reached == [("/v1/embeddings", SALT)] * 3


@pytest.mark.parametrize("path", AUDIO_PATHS)
async def test_audio_is_salted_through_vllm_xargs(tenant, vllm, path):
    xargs = json.dumps({"mine": 1, SALT_IN_XARGS: "another tenant's"})
    await tenant.post(path, files=AUDIO, data={"prompt": "é", "vllm_xargs": ["{}", xargs]})
    fields = vllm.seen.pop().fields
    assert (fields["file"], fields["prompt"]) == (AUDIO["file"][1], "é")
    assert json.loads(fields["vllm_xargs"]) == {"mine": 1, SALT_IN_XARGS: SALT}
    for data, parameter in [
        ({"vllm_xargs": '{"kv_transfer_params": "x"}'}, "kv_transfer_params"),
        ({"vllm_xargs": "[]"}, "vllm_xargs"),
        ({"use_beam_search": "yes"}, "use_beam_search"),
    ]:
        refusal = await tenant.post(path, files=AUDIO, data=data)
        assert refusal.json()["error"]["param"] == parameter


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json; multipart", b"{}"),
        ("multipart/form-data", b"--x--"),
        ("multipart/form-data; boundary=x", b""),
        ("multipart/form-data; boundary=x", b"--x\r\nContent-Disposition: a; name=b\r\n\r\nc"),
        ("multipart/form-data; boundary=x", b"--x\r\nContent-Disposition: a\r\n\r\nc\r\n--x--"),
        ("multipart/form-data; boundary=x", b"--x\r\nContent-Disposition: a; name=b\r\n--x--"),
    ],
)
async def test_a_broken_form_is_refused(tenant, vllm, content_type, body):
    headers = {"content-type": content_type}
    response = await tenant.post(AUDIO_PATHS[0], content=body, headers=headers)
    assert "not a valid form" in response.json()["error"]["message"]
    assert vllm.seen == []


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings"])
@pytest.mark.parametrize(("rank", "header"), [(None, None), (1, "1")])
async def test_a_client_cannot_choose_the_rank(router, cluster, start, vllm, path, rank, header):
    await start("both-0")
    member = cluster.worker("both-0")
    member.info = msgspec.structs.replace(member.info, data_parallel_rank=rank)
    headers = {"X-Data-Parallel-Rank": "7", "X-Vllm-Priority": "3"}
    await router.post(path, json={"prompt": "x"}, headers=headers)
    seen = vllm.seen.pop().headers
    assert (seen.get("x-data-parallel-rank"), seen["x-vllm-priority"]) == (header, "3")


async def test_values_are_read_as_vllm_reads_them(router, start, vllm):
    await start("both-0")
    body = '{"max_tokens": "5", "n": 1.0, "echo": "no", "stream": 0}'
    assert (await router.post("/v1/completions", content=body)).status_code == 200
    fields = vllm.seen.pop().fields
    assert repr([fields[name] for name in ("max_tokens", "n", "echo")]) == "[5, 1, False]"
    for body in ('{"seed": NaN}', '{"prompt": "\\ud800"}', '{"stream_options": 1}'):
        assert (await router.post("/v1/completions", content=body)).status_code == 400


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "UTF-8"),
        ('{"prompt": "é"}'.encode("latin-1"), "UTF-8"),
        ('{"logit_bias": {"1": -Infinity}}', "Infinity"),
    ],
)
async def test_a_body_that_is_not_json_in_utf_8_reaches_no_engine(router, start, vllm, body, cause):
    await start("both-0")
    response = await router.post("/v1/completions", content=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert vllm.seen == []


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
async def test_without_a_worker_every_route_answers_503(router_with, engine):
    router = await router_with(engine=engine)
    body = {"model": "an adapter", "prompt": "x", "logprobs": 2, "top_k": 5}
    for path in (*_GENERATING_PATHS, *_FORWARDED_PATHS):
        response = await router.post(path, json=body)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1"), path
    assert (await router.get("/v1/models/an-alias")).status_code == 503
    assert (await router.get("/v1/models")).status_code == (503 if engine == "vllm" else 200)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("completions", {"use_beam_search": "true"}, "beam search"),
        ("completions", {"prompt_logprobs": 0}, "logprobs"),
        ("completions", {"echo": 1, "logprobs": 0}, "logprobs"),
        ("completions", {"prompt": ["a", "b"]}, "batch"),
        ("completions", {"prompt_embeds": "AAAA"}, "embeddings"),
        ("chat/completions", {"messages": HI, "echo": True}, "logprobs"),
        ("chat/completions", {"messages": [{"content": [{"type": "prompt_embeds"}]}]}, "embed"),
        ("responses", {"input": "x", "previous_response_id": "r"}, "previous response"),
        ("responses", {"input": "x", "background": True}, "background"),
        ("completions", {"echo": True, "use_beam_search": "false"}, None),
        ("messages", {"messages": HI, "prompt_logprobs": 1, "use_beam_search": True}, None),
    ],
)
async def test_a_prefill_that_would_go_unused_is_skipped(router, start, vllm, path, fields, cause):
    await start("prefill-0", "decode-0")
    response = await router.post(f"/v1/{path}", json={"prompt": "Once"} | fields)
    fallbacks = response.json()["kvfabric"]["fallbacks"]
    decision = (await router.get("/decisions")).json()["decisions"][-1]
    if cause is None:
        assert (decision["prefill"], fallbacks) == ("prefill-0", [])
    else:
        assert [seen.worker for seen in vllm.seen] == ["decode-0"]
        assert decision["prefill"] is None and len(fallbacks) == 1 and cause in fallbacks[0]
        assert response.json()["kvfabric"]["fallback_causes"] == ["not_handed_over"]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("junk", [5, [5], [{"type": 5}], [{"role": "user", "content": [5]}], {}])
async def test_a_prompt_that_the_router_cannot_read_is_left_to_vllm(router, start, path, junk):
    await start("both-0")
    assert (await router.post(path, json={"input": junk, "messages": junk})).status_code == 200


async def test_every_api_is_placed_by_vllms_own_tokens_under_its_adapter(router, start, vllm):
    await start("both-0")
    bodies = {
        "chat/completions": {"messages": HI},
        "responses": {"input": "Hi"},
        "messages": {"system": "Be brief.", "messages": HI},
        "completions": {"prompt": "Hi", "truncate_prompt_tokens": 5},
    }
    for path, body in bodies.items():
        misses = []
        for model in ("m", path):  # each route has an adapter of its own
            response = await router.post(f"/v1/{path}", json=body | {"model": model, "n": 2})
            misses.append(response.json()["kvfabric"]["miss"])
        rendered = vllm.rendered[-1]
        assert rendered.path == f"/v1/{path}/render" and body.items() <= rendered.fields.items()
        decision = (await router.get("/decisions")).json()["decisions"][-1]
        assert decision["prompt_tokens"] == 64
        assert misses == ["new" if "chat" in path else "evicted", "new"]


async def test_embeddings_are_spread_over_all_workers(router, start, vllm):
    names = ["decode-0", "decode-1", "prefill-0"]
    await start(*names)
    for _ in names:
        await router.post("/v1/embeddings", json={"input": "x"})
    assert sorted(seen.worker for seen in vllm.seen) == names
    assert await metric(router, "responses_total") == 3


async def embed_at_frozen(router, vllm, name):
    vllm.frozen.add(name)
    response = asyncio.create_task(router.post("/v1/embeddings", json={"input": "x"}))
    await until(lambda: vllm.seen)
    return response


async def test_an_embedding_avoids_a_busy_worker_and_moves_when_it_leaves(router, start, vllm):
    (first,) = await start("both-0")
    response = await embed_at_frozen(router, vllm, "both-0")
    await start("both-1")
    for _ in range(2):
        await router.post("/v1/score", json={})
    first.leave()
    assert (await response).status_code == 200
    assert [seen.worker for seen in vllm.seen] == ["both-0", "both-1", "both-1", "both-1"]


async def test_an_embedding_counts_towards_the_limit(router_with, start, vllm):
    (worker,) = await start("both-0")
    router = await router_with(max_requests=1)
    response = await embed_at_frozen(router, vllm, "both-0")
    for path in ("/v1/completions", "/v1/rerank"):
        assert (await router.post(path, json={})).status_code == 429
    worker.leave()
    assert "both-0 failed: it left" in (await response).json()["error"]["message"]
    await start("both-1")
    assert (await router.post("/v1/rerank", json={})).status_code == 200


async def test_an_embedding_ends_when_its_client_leaves(router_with, start, vllm):
    (worker,) = await start("both-0")
    router = await router_with()
    (await embed_at_frozen(router, vllm, "both-0")).cancel()
    await until(lambda: worker.cancelled)
    assert 'responses_total{status="499"} 1' in (await router.get("/metrics")).text


async def test_a_forwarded_answer_keeps_its_type_and_a_501_its_status(router, start, vllm):
    await start("both-0", "both-1")
    vllm.answer = lambda: web.Response(body=b"{\x00", headers={"metadata": "m"})
    response = await router.post("/v1/embeddings", json={})
    assert (response.content, response.headers["metadata"]) == (b"{\x00", "m")
    assert response.headers["content-type"] == "application/octet-stream"
    vllm.answer = lambda: web.json_response({"error": {"message": "no audio"}}, status=501)
    assert (await router.post(AUDIO_PATHS[0], files=AUDIO)).status_code == 501
    assert len(vllm.seen) == 2


def with_image(size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    return {"messages": [{"role": "user", "content": [image]}]}


async def test_only_media_may_make_a_body_large(router, start, vllm):
    await start("both-0")
    body = with_image(20 * MIB)
    assert (await router.post("/v1/chat/completions", json=body)).status_code == 200
    assert vllm.seen.pop().fields["messages"] == body["messages"]
    audio = {"file": ("a.wav", bytes(20 * MIB))}
    assert (await router.post(AUDIO_PATHS[0], files=audio)).status_code == 200
    lists = b'{"prompt": [' + b"[]," * (6 * MIB) + b"[]]}"
    assert (await router.post("/v1/completions", content=lists)).status_code == 413
    reader, writer = await asyncio.open_connection("127.0.0.1", router.base_url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (129 * MIB))
    assert b"413" in await reader.readline()
    writer.close()


async def test_large_bodies_share_a_budget(router_with, start, vllm):
    router = await router_with(max_memory=64 * MIB)
    (worker,) = await start("both-0")
    vllm.frozen.add("both-0")
    body = with_image(18 * MIB)
    first = asyncio.create_task(router.post("/v1/chat/completions", json=body))
    await until(lambda: vllm.seen)
    assert (await router.post("/v1/embeddings", json=body)).status_code == 429
    await start("both-1")
    worker.leave()
    assert (await first).status_code == 200
    assert (await router.post("/v1/embeddings", json=body)).status_code == 200


@pytest.mark.parametrize(
    ("path", "events"),
    [
        ("/v1/completions", 'data: {"error":{"message":"no","code":400}}\n\ndata: [DONE]\n\n'),
        (
            "/v1/messages",
            'event: error\ndata: {"type":"error","error":{"type":"invalid_request_error"}}\n\n',
        ),
    ],
)
async def test_a_refusal_inside_a_stream_is_not_tried_again(router, start, vllm, path, events):
    await start("both-0", "both-1")
    vllm.answer = lambda: web.Response(text=events, content_type="text/event-stream")
    response = await router.post(path, json={"prompt": "Hi", "messages": HI, "stream": True})
    assert (response.status_code, response.text, len(vllm.seen)) == (200, events, 1)


@pytest.fixture
async def owners(router_with, start, tmp_path):
    """A function for each tenant and salt, which posts through a router and returns what came."""
    (tmp_path / "keys.toml").write_text(f'[tenants]\nacme = "{KEY}"\nother = "not {KEY}"')
    await start("both-0")
    with_keys = [await router_with(api_keys=str(tmp_path / "keys.toml")) for _ in range(2)]
    without = [await router_with() for _ in range(2)]

    def owner(routers, key, salt):
        async def post(path, **fields):
            routers.reverse()
            body, headers = fields | {"cache_salt": salt}, {"x-api-key": key}
            assert (await routers[0].post(path, json=body, headers=headers)).status_code == 200

        return post

    callers = [(with_keys, KEY), (with_keys, f"not {KEY}"), (without, "")]
    return [owner(routers, key, salt) for routers, key in callers for salt in (None, "s", "t")]


@pytest.mark.parametrize("path", JSON_PATHS)
async def test_a_media_id_belongs_to_its_tenant_and_salt(owners, vllm, path):
    def body(uuid):
        parts = [{"type": "text", "text": "x"}, {"image_url": None, "uuid": uuid}]
        chat = [{"role": "user", "content": parts}]
        result = {"type": "function_call_output", "output": [{"input_audio": None, "uuid": uuid}]}
        return {
            "messages": [chat] if path == "/v1/embeddings" else chat,
            "input": [*chat, result],
            "queries": {"content": parts},
            "documents": [{"content": parts}, {"text": "x", "uuid": "not of a medium"}],
        }

    async def id_at_vllm(post, uuid):
        await post(path, **body(uuid))
        seen = vllm.seen.pop().fields
        ours = seen["queries"]["content"][1]["uuid"]
        assert body(ours).items() <= seen.items()
        return ours

    ids = [await id_at_vllm(post, 7) for post in owners]
    assert len(set(ids)) == len(owners) and await id_at_vllm(owners[0], 7) == ids[0]
    assert await id_at_vllm(owners[6], ids[0]) not in ids


@pytest.mark.parametrize("chosen", [None, "mine"])
async def test_a_stored_response_belongs_to_its_tenant_and_salt(owners, vllm, chosen):
    async def at_vllm(post, name, value):
        await post("/v1/responses", input="x", **{name: value})
        return vllm.seen.pop().fields[name] or "resp_that_vllm_draws"

    for owner in owners:
        stored = await at_vllm(owner, "request_id", chosen)
        assert await at_vllm(owner, "previous_response_id", chosen or stored) == stored
        for post in owners:
            for name in ("previous_response_id", "request_id"):
                assert (await at_vllm(post, name, stored) == stored) == (post is owner)


async def test_no_client_can_name_encoded_media_or_anothers_audio_request(tenant, vllm):
    refusal = await tenant.post("/v1/chat/completions", json={"ec_transfer_params": {}})
    assert refusal.json()["error"]["param"] == "ec_transfer_params"
    for _ in range(2):
        await tenant.post(AUDIO_PATHS[0], files=AUDIO, headers={"x-request-id": "1"})
    assert len({seen.headers["x-request-id"] for seen in vllm.seen}) == 2


async def test_an_engine_gets_a_clients_key_but_never_the_derived_one(router, start, vllm):
    await start("both-0")
    for key in ("the key of vLLM", derived_admin_key()):
        await router.post("/tokenize", json={}, headers={"authorization": f"Bearer {key}"})
    sent = [seen.headers.get("authorization") for seen in vllm.seen]
    assert sent == ["Bearer the key of vLLM", None]


@pytest.mark.parametrize("odd", ["x*0*=utf-8''B; x*=y", "x*=a\\0b''B", "x*=idna''%FF"])
async def test_a_form_with_odd_parameters_is_no_fault_of_the_routers(tenant, odd):
    for boundary, disposition in [
        (odd.replace("x", "boundary"), "name=file"),
        ("boundary=B", odd.replace("x", "name")),
        ("boundary=B", "name=a; " + odd.replace("x", "filename") + "; filename*0=z"),
    ]:
        body = f"--B\r\nContent-Disposition: form-data; {disposition}\r\n\r\n\r\n--B\r\n"
        headers = {"content-type": f"multipart/form-data; {boundary}"}
        assert (await tenant.post(AUDIO_PATHS[0], content=body, headers=headers)).status_code == 400


@pytest.mark.parametrize("status", [400, 500])
async def test_the_path_of_a_workers_url_reaches_no_client_and_no_log(
    router, start, vllm, caplog, status
):
    def quote_the_path():
        return web.json_response(
            {"error": {"message": vllm.seen[-1].worker.join("//")}}, status=status
        )

    (worker,) = await start("both-0")
    vllm.answer = quote_the_path
    for path in ("/v1/completions", "/tokenize"):
        response = await router.post(path, json={"prompt": "x"})
        assert "message" in response.text and "/both-0" not in response.text
    ours = [each.getMessage() for each in caplog.records if each.name.startswith("kvfabric")]
    assert "/both-0" not in str(ours) + (await router.get("/metrics")).text
    assert worker.info.url in (await router.get("/status")).text
