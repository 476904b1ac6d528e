"""Sessions in front of vLLM: recognising their turns, keeping them, and naming them by id."""

import asyncio
import random

import pytest
from aiohttp.test_utils import TestServer as Server

from kvfabric.base.sizes import KIB, MIB
from kvfabric.control.routing import Retention
from kvfabric.router.engines.vllm.reading import RECOGNISED_BYTES
from kvfabric.router.engines.vllm.resumption import EchoFilter
from kvfabric.router.sessions import prefixes
from kvfabric.scheduler.scheduler import Load
from tests.router.engines.answers import metric
from tests.router.engines.played import PlayedFleet, plain_template
from tests.support import until

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
KEYS = {name: f"the key of {name}, at length" for name in ("acme", "other", "root")}
MARK = {"type": "ephemeral"}


@pytest.fixture
async def fleet(join, tokenizer):
    fleet = PlayedFleet(tokenizer)
    async with Server(fleet.app, host="127.0.0.1") as server:
        for name in ("both-0", "both-1"):
            url = f"http://127.0.0.1:{server.port}/{name}"
            fleet.add(*await join(name, url=url, context=1 << 20))
        yield fleet
        fleet.thawed.set()
        for task in fleet.tasks:
            task.cancel()


@pytest.fixture
async def callers(router_with, tmp_path):
    """A client for each key, all of one router."""
    tenants = "".join(f'{name} = "{KEYS[name]}"\n' for name in ("acme", "other"))
    (tmp_path / "keys.toml").write_text(f'admin = ["{KEYS["root"]}"]\n[tenants]\n{tenants}')
    router = await router_with(api_keys=str(tmp_path / "keys.toml"))

    def caller(name):
        async def call(path, method="POST", headers=(), **fields):
            headers = dict(headers) | {"x-api-key": KEYS[name]}
            return await router.request(method, path, json=fields or None, headers=headers)

        return call

    return {name: caller(name) for name in KEYS}


def text(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def say(role, size, seed=0):
    return {"role": role, "content": [{"type": "text", "text": text(size, seed)}]}


def conversation(turns, seed=0, first=RECOGNISED_BYTES):
    messages = [say("user", first, seed)]
    for turn in range(turns):
        messages += [say("assistant", 100, turn), say("user", 900, turn)]
    return messages


async def hit_of(router, path, body):
    """Post a request, and return the hit that the router expected, and the one that it got."""
    answer = (await router.post(path, json=body)).raise_for_status().json()
    decision = (await router.get("/decisions")).json()["decisions"][-1]
    return decision["cached_tokens"], sum(answer["kvfabric"]["hits"].values())


# ---- what the router expects ----


def as_claude_code(messages, turn):
    """Its billing header differs in each request, and its marker moves to the last message."""
    last = messages[-1] | {"content": [messages[-1]["content"][0] | {"cache_control": MARK}]}
    header = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"}
    return {"system": [header, {"type": "text", "text": "Hi"}], "messages": [*messages[:-1], last]}


@pytest.mark.parametrize(
    ("path", "body_of"),
    [
        (CHAT, lambda messages, turn: {"messages": [say("system", 99), *messages], "seed": turn}),
        (MESSAGES, as_claude_code),
        (RESPONSES, lambda messages, turn: {"input": messages, "max_output_tokens": 5 + turn}),
    ],
)
async def test_a_long_sessions_later_turns_are_not_rendered_and_hit(router, fleet, path, body_of):
    lengths = {}
    for turn in (0, 1, 2, 30, 31, 60):  # The later ones are past the messages that are searched.
        for session in range(3):
            body = body_of(conversation(turn, session), turn)
            expected, hit = await hit_of(router, path, body)
            assert expected == hit >= lengths.get(session, 0) // 16 * 16
            lengths[session] = len(fleet.tokens_of(fleet.bodies[-1]))
            last = (await router.get("/decisions")).json()["decisions"][-1]
            assert last["prompt_tokens"] == lengths[session]
    assert len(fleet.renders) == 3
    assert await metric(router, "prompt_disagreements_total") == 0


async def test_a_turn_hashes_only_about_what_it_adds(router, fleet, monkeypatch):
    hashed, chain = [], prefixes.chained_keys
    await router.post(CHAT, json={"messages": conversation(0, first=200 * KIB)})
    monkeypatch.setattr(
        prefixes, "chained_keys", lambda *given: hashed.append(len(given[1]) // 4) or chain(*given)
    )
    expected, hit = await hit_of(router, CHAT, {"messages": conversation(1, first=200 * KIB)})
    assert expected == hit > 200 * KIB and 1000 < sum(hashed) < 4000


async def test_a_long_text_that_grows_is_recognised_too(router, fleet):
    for size in (40_000, 40_100, 50_000):
        await router.post("/v1/completions", json={"prompt": text(60_000)[:size], "suffix": None})
    families = (await router.get("/metrics")).text
    assert 'kvfabric_prompts_total{known_by="earlier_turn"} 2.0' in families


async def test_a_short_turn_is_rendered_and_its_repeat_is_not(router, fleet):
    for turn in (0, 1, 1):
        expected, hit = await hit_of(router, CHAT, {"messages": conversation(turn, first=500)})
        assert expected == hit and (hit > 500) == (turn > 0)
    assert len(fleet.renders) == 2


@pytest.mark.parametrize(("length", "hit"), [(63, 48), (64, 48), (65, 64)])
async def test_a_prompts_last_block_is_never_expected_to_hit(router, fleet, length, hit):
    for expected in (0, hit):
        assert await hit_of(router, RESPONSES, {"input": "x" * length}) == (expected, expected)


@pytest.mark.parametrize(
    "change", [{"cache_salt": "s"}, {"tools": [{"name": "f"}]}, {"a_field_of_tomorrow": 1}]
)
async def test_a_turn_is_not_taken_for_one_that_may_have_another_prompt(router, fleet, change):
    await router.post(CHAT, json={"messages": conversation(0)})
    await router.post(CHAT, json={"messages": conversation(1)} | change)
    assert len(fleet.renders) == 2


async def test_a_template_that_rewrites_its_history_is_counted_and_followed(router, fleet):
    await router.post(CHAT, json={"messages": conversation(1)})
    fleet.template = lambda body: plain_template(body).replace(text(100), "forgotten")
    expected, hit = await hit_of(router, CHAT, {"messages": conversation(2)})
    assert await metric(router, "prompt_disagreements_total") == 1
    assert await metric(router, "prompt_disagreement_tokens_total") == expected - hit > 900
    expected, hit = await hit_of(router, CHAT, {"messages": conversation(3)})
    assert expected == hit > RECOGNISED_BYTES + 2000


async def test_a_router_that_has_not_seen_a_session_finds_it(router_with, fleet):
    for turn in range(3):
        expected, hit = await hit_of(await router_with(), CHAT, {"messages": conversation(turn)})
        assert expected == hit and (hit > RECOGNISED_BYTES) == (turn > 0)


@pytest.mark.parametrize(("path", "status"), [(CHAT, 403), (MESSAGES, 403), (CHAT, 500)])
async def test_without_vllms_render_routes_repeats_still_hit(router, fleet, path, status):
    fleet.render_status = status
    for session in range(4):
        body = {"messages": conversation(0, session, first=500)}
        await router.post(path, json=body)
        expected, hit = await hit_of(router, path, body)
        assert expected == hit > 500
    assert ("tokenize" in fleet.renders) == ((path, status) == (CHAT, 403))


async def test_a_request_that_thinks_is_rendered_with_room_for_its_thoughts(router, fleet):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    body = {"messages": conversation(0, first=500)} | thinking
    assert (await router.post("/cache/lookup", json=body)).json()["tokens"] > 500
    await router.post(MESSAGES, json=body | {"max_tokens": 4000, "media_io_kwargs": {"video": {}}})
    assert 'prompts_total{known_by="renderer"} 1.0' in (await router.get("/metrics")).text


async def test_a_chat_with_media_counts_its_text_and_hits_only_with_the_same_media(router, fleet):
    def about(image):
        part = {"type": "image_url", "image_url": {"url": f"data:,{image * 100_000}"}}
        return {"messages": [say("user", 40_000), {"role": "user", "content": [part]}]}

    fleet.thawed.clear()
    first = asyncio.create_task(router.post(CHAT, json=about("a")))
    await until(lambda: fleet.bodies)
    assert (
        10_000 <= (await router.get("/decisions")).json()["decisions"][0]["prompt_tokens"] < 11_000
    )
    fleet.thawed.set()
    await first
    expected, hit = await hit_of(router, CHAT, about("a"))
    assert expected == hit > 40_000 and fleet.renders == []
    assert (await router.post(CHAT, json=about("b"))).json()["kvfabric"]["miss"] == "new"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_the_echoed_prompt_is_dropped_however_it_is_cut(size):
    start, rest = (
        b'data: {"a":"\\"prompt_token_ids\\":[1]","prompt_token_ids":[',
        b'1,22,333],"b":[4]}',
    )
    parts = [start + rest[:size], *(rest[at : at + size] for at in range(size, len(rest), size))]
    drop, goes_on, kept = EchoFilter(), True, b""
    for part in parts:
        if goes_on:
            part, goes_on = drop(part)
        kept += part
    assert kept == start + b'],"b":[4]}'


# ---- memory ----


async def test_past_its_memory_the_router_forgets_prompts_and_then_refuses(router_with, fleet):
    router = await router_with(max_memory=4 * MIB)
    for session in range(30):
        await router.post(CHAT, json={"messages": conversation(0, session, first=100 * KIB)})
        assert await metric(router, "memory_bytes") <= 3 * MIB
    assert await metric(router, "memory_bytes") > 2 * MIB

    fleet.thawed.clear()
    waiting = []
    while not (waiting and waiting[-1].done()):
        body, before = {"messages": conversation(0, len(waiting), 50 * KIB)}, len(fleet.bodies)
        waiting.append(asyncio.create_task(router.post(CHAT, json=body)))
        await until(lambda before=before: waiting[-1].done() or len(fleet.bodies) > before)
        assert await metric(router, "memory_bytes") <= 4 * MIB
    refusal = waiting.pop().result()
    assert (refusal.status_code, len(waiting) > 5) == (429, True) and "--max-memory" in refusal.text
    fleet.thawed.set()
    assert {each.status_code for each in await asyncio.gather(*waiting)} == {200}
    assert 'memory_bytes{use="requests"} 0.0' in (await router.get("/metrics")).text
    too_large = {"messages": conversation(0, first=2 * MIB)}
    assert (await router.post(CHAT, json=too_large)).status_code == 413


# ---- retention ----


def hints(kind, **payload):
    action = {"action_id": "1", "action_type": kind, "action_version": "1", "payload": payload}
    return {"kv_hints": {"protocol_version": "0.1", "message_id": "m", "actions": [action]}}


def marked(**marker):
    return [{"type": "text", "text": "Hi", "cache_control": MARK | marker}]


@pytest.mark.parametrize(
    ("fields", "headers", "retention"),
    [
        ({}, {}, None),
        ({}, {"x-session-id": "s"}, {"seconds": 300, "session": "s"}),
        ({"session_id": "s", "prompt_cache_key": "k"}, {}, {"seconds": 300, "session": "s"}),
        ({"prompt_cache_key": "k"}, {}, {"seconds": 300, "session": "k"}),
        ({"prompt_cache_retention": "24h"}, {}, {"seconds": 86_400}),
        ({"prompt_cache_retention": "in_memory"}, {}, {"seconds": 300}),
        ({"prompt_cache_options": {"ttl": "30m"}}, {}, {"seconds": 1800}),
        ({"cache_control": MARK}, {}, {"seconds": 300}),
        ({"system": marked(ttl="1h") + marked(ttl="5m")}, {}, {"seconds": 3600}),
        ({"system": marked(ttl="999h")}, {}, {"seconds": 86_400}),
        ({"system": marked(ttl=["soon"])}, {}, {"seconds": 300}),
        ({"tools": [{"name": "f", "cache_control": MARK}]}, {}, {"seconds": 300}),
        (hints("cpu.retain", lease_id="l", ttl_s=9e9), {}, {"seconds": 3600, "session": "l"}),
        (hints("cpu.release"), {"x-session-id": "s"}, {"seconds": 0, "session": "s"}),
        (hints("gpu.warm") | {"prompt_cache_key": 5}, {}, None),
        ({"kv_hints": "nonsense"}, {}, None),
    ],
)
async def test_each_apis_wish_reaches_the_worker(router, fleet, fields, headers, retention):
    body = {"messages": conversation(0, first=100)} | fields
    (await router.post(MESSAGES, json=body, headers=headers)).raise_for_status()
    assert fleet.bodies[-1]["kv_transfer_params"]["kvfabric"].get("retention") == retention


@pytest.mark.parametrize("ttl", ["5m", "1h"])
async def test_anthropics_usage_says_for_how_long_it_was_written(router, fleet, ttl):
    body = {"system": marked(ttl=ttl), "messages": conversation(0, first=100)}
    first, again = [(await router.post(MESSAGES, json=body)).json()["usage"] for _ in range(2)]
    written, partial = divmod(len(fleet.tokens_of(fleet.bodies[-1])), 16)
    nothing = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
    assert first == {
        "input_tokens": partial,
        "cache_read_input_tokens": 0,
        "cache_creation_input_tokens": 16 * written,
        "cache_creation": nothing | {f"ephemeral_{ttl}_input_tokens": 16 * written},
    }
    assert (again["cache_read_input_tokens"], again["cache_creation"]) == (16 * written, nothing)


# ---- the controller ----


@pytest.mark.parametrize(
    ("body", "route"),
    [
        ({"messages": conversation(0, first=50), "max_tokens": 5}, "v1/chat/completions"),
        ({"messages": conversation(0, first=50), "system": marked()}, "v1/messages"),
        ({"messages": conversation(0, first=50), "tools": [{"input_schema": {}}]}, "v1/messages"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "v1/messages"),
        ({"messages": conversation(0, first=50), "api": "messages"}, "v1/messages"),
        ({"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 5}, "v1/responses"),
    ],
)
async def test_the_controller_has_vllm_render_the_body_of_any_api(router, fleet, body, route):
    (await router.post("/cache/lookup", json=body)).raise_for_status()
    assert fleet.renders == [f"{route}/render"]
    assert fleet.managed[-1].prompt.tokens[-20:] == fleet.tokens_of(body)[-20:]


async def test_an_id_names_its_prompt_for_its_owner_alone(callers, fleet):
    acme, other, root = callers.values()
    for turn in range(2):
        answer = await acme(CHAT, messages=conversation(turn), session_id="s", cache_salt="x")
    tokens = fleet.tokens_of(fleet.bodies[-1])
    for name in ({"session_id": "s"}, {"request_id": answer.json()["id"]}):
        for caller, salt in [(acme, {"cache_salt": "x"}), (root, {})]:
            assert (await caller("/cache/lookup", **name, **salt)).json()["tokens"] == len(tokens)
            prompt = fleet.managed[-1].prompt
            assert (prompt.tokens, prompt.tenant, prompt.salt) == (tokens, "acme", "x")
        for action in ("lookup", "prefetch", "pin", "release", "explain", "clear"):
            assert (await other(f"/cache/{action}", **name, cache_salt="x")).status_code == 404
            assert (await acme(f"/cache/{action}", **name)).status_code == 404

    await other(CHAT, messages=conversation(0, first=50), session_id="s")
    assert "Several tenants" in (await root("/cache/lookup", session_id="s")).text
    fleet.managed.clear()
    (await root("/cache/release", session_id="s", tenant="acme")).raise_for_status()
    released, *unpins = fleet.managed
    assert (released.retention, released.tenant) == (Retention(0, "s"), "acme")
    unpinned = {(job.name, job.prompt is None, job.salt) for job in unpins if job.action == "unpin"}
    assert {("session s", True, "x"), (None, False, "x")} < unpinned


async def test_a_session_is_released_even_when_its_prompt_is_forgotten(router_with, fleet):
    router = await router_with(max_memory=MIB)
    for session in range(20):
        body = {"messages": conversation(0, session, 50 * KIB), "session_id": str(session)}
        (await router.post(CHAT, json=body)).raise_for_status()
    assert (await router.post("/cache/pin", json={"session_id": "0"})).status_code == 410
    (await router.post("/cache/release", json={"session_id": "0"})).raise_for_status()
    assert (fleet.managed[0].retention, fleet.managed[0].prompt) == (Retention(0, "0"), None)
    assert all(job.name for job in fleet.managed if job.action == "unpin")


async def test_nobody_lends_a_continued_response_their_scope_by_taking_its_id(callers, fleet):
    acme, other, _ = callers.values()
    first = (await acme(RESPONSES, input=text(200))).json()["id"]
    await other(CHAT, headers={"x-request-id": first}, messages=conversation(0), cache_salt="s")
    second = (await acme(RESPONSES, input=text(100), previous_response_id=first)).json()["id"]
    assert (await acme("/cache/lookup", request_id=second)).json()["tokens"] == 300
    assert (fleet.managed[-1].prompt.tenant, fleet.managed[-1].prompt.salt) == ("acme", None)


@pytest.mark.parametrize("session", [{"session_id": "s"}, {}])
async def test_an_explanation_says_where_a_turn_parted(callers, fleet, session):
    async def explained(caller, minute, turn):
        system = {"role": "system", "content": f"{'Be brief. ' * 9}It is 10:{minute} now."}
        chat = [system, *conversation(turn, first=500)]
        answer = (await callers["acme"](CHAT, messages=chat, **session)).json()
        name = session or {"request_id": answer["id"]}
        return (await callers[caller]("/cache/explain", **name)).json()

    first = await explained("root", 15, 0)
    assert first["previous_request_id"] is None
    same = await explained("root", 15, 1)
    assert (same["previous_request_id"], same["difference"]) == (first["request_id"], "none")
    changed = await explained("root", 16, 2)
    at = plain_template(fleet.bodies[-1]).index("10:16") + 4
    assert (changed["first_difference"], changed["difference"]) == (at, "timestamp")
    assert changed["this"] != changed["other"] and f"at token {at}" in changed["detail"]

    for_tenant = await explained("acme", 17, 3)
    assert for_tenant["first_difference"] == at // 16 * 16 != at
    assert not {"before", "this", "other"} & for_tenant.keys()


# ---- stored responses ----


@pytest.mark.parametrize("chosen", [False, True])
async def test_a_response_is_continued_through_any_router(router_with, fleet, chosen):
    routers = [await router_with() for _ in range(2)]
    for chain in range(4):
        previous, length = None, 0
        for turn in range(3):
            body = {"input": text(200, chain + turn), "previous_response_id": previous}
            body["request_id"] = f"mine {chain}.{turn}" if chosen else None
            for number, worker in enumerate(fleet.workers.values()):  # They take turns to be busy.
                worker.load = Load(queued_tokens=(number + chain + turn) % 2 * 10**6)
                worker.report()
            router = routers[turn % 2]
            await router.get("/status")
            answer = (await router.post(RESPONSES, json=body)).raise_for_status().json()
            previous, length = answer["id"], length + 200
            decision = (await router.get("/decisions")).json()["decisions"][-1]
            assert decision["prompt_tokens"] == length
    assert sum([await metric(router, "prompt_tokens_total") for router in routers]) == 4 * 1200
    assert len(fleet.stored) == 2


async def test_a_response_is_fetched_and_cancelled_by_its_owner_alone(callers, fleet):
    acme, other, _ = callers.values()
    for salt, query in [(None, "?"), ("s", "?cache_salt=s")]:
        answer = (await acme(RESPONSES, input=text(100), cache_salt=salt)).json()
        path = f"{RESPONSES}/{answer['id']}"
        fetched = (await acme(path + query, "GET")).json()
        assert (fetched["id"], fetched["usage"]) == (answer["id"], answer["usage"])
        assert (await acme(f"{path}/cancel{query}")).status_code == 200
        stream = await acme(f"{path}{query}&stream=true&starting_after=2", "GET")
        assert stream.text == "event: a\ndata: {}\n\n"
        worker = answer["kvfabric"]["decode"]
        options = {"stream": "true", "starting_after": "2"}
        assert fleet.fetched[-2:] == [(worker, "POST", {}), (worker, "GET", options)]
        assert (await other(path + query, "GET")).status_code == 404
        assert (await other(f"{path}/cancel{query}")).status_code == 404
        assert (await acme(path + "?cache_salt=another", "GET")).status_code == 404


@pytest.mark.parametrize("name", ["%2e%2e", "..%2f..%2fversion", "a%3fb", f"resp_{0:024}_{0:012}"])
async def test_no_id_reaches_another_of_vllms_routes(router, fleet, name):
    response = await router.get(f"{RESPONSES}/{name}")
    assert response.status_code == 404 and "There is no stored response" in response.text
    assert all(query == {} for _, _, query in fleet.fetched)
