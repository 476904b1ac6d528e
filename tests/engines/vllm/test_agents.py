"""Agents' traffic on two real vLLM servers, each of which has joined two routers."""

import contextlib
import json
import secrets
from collections import Counter
from typing import NamedTuple

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvfabric.launch.commands import GUARD
from kvfabric.router.engines.vllm.reading import RECOGNISED_BYTES
from tests.e2e.processes import Client, Command
from tests.engines.vllm.agents import (
    APIS,
    CONTEXT,
    TEMPLATES,
    Chat,
    Messages,
    Responses,
    save_model,
)
from tests.engines.vllm.servers import START_S, vllm
from tests.engines.vllm.streams import events_of
from tests.engines.vllm.usage import cached_in
from tests.models import random_prompt
from tests.support import eventually, free_port, kvfabric

pytestmark = pytest.mark.timeout(START_S + 120)

WORKERS = ("worker-0", "worker-1")
BLOCK, CHUNK = 128, 256
TOKEN_BYTES = 512
RUNNING = 4
POOL_TOKENS, TIER_TOKENS = 24_576, 32_768
FLAGS = [
    *("--max-model-len", CONTEXT, "--max-num-batched-tokens", 2048, "--max-num-seqs", RUNNING),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    *("--enable-scale-out", "--enable-prompt-tokens-details", "--trust-request-chat-template"),
    *("--middleware", GUARD),
]
ENV = {"KVFABRIC_SECRET": "sixteen letters or more", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
LONG = RECOGNISED_BYTES + 4000
ENDLESS = {"max_output_tokens": CONTEXT - 2000, "extra_body": {"ignore_eos": True}}


class Served(NamedTuple):
    """What vLLM reported of one request, and what the router had made of it."""

    id: str
    worker: str
    tokens: int
    hits: dict[str, int]
    usage: dict
    expected: int
    known_by: str
    wrong_tokens: int

    @property
    def hit(self):
        return sum(self.hits.values())

    @property
    def was_expected(self):
        return self.hit == self.expected


class Router(Client):
    def counters(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        found = Counter()
        for sample in (sample for family in families for sample in family.samples):
            name = sample.name.removeprefix("kvfabric_")
            found[name, sample.labels.get("known_by")] += sample.value
        return found

    def send(self, session, *, max_tokens=2, **fields):
        """Send the session as it stands. The usage, /decisions and /metrics must agree on it."""
        self.wait_for_reports()
        before = self.counters()
        body = session.body(max_tokens) | {"model": self.model} | fields
        if body.get("stream") and isinstance(session, Chat):
            body["stream_options"] = {"include_usage": True}
        response = self.http.post(session.path, json=body)
        assert response.status_code == 200, response.text
        chunks = events_of(response) if body.get("stream") else [response.json()]
        holders = [each.get("response") or each.get("message") or each for each in chunks]
        usage = [each["usage"] for each in holders if each.get("usage")][-1]
        return self.served(before, holders[0]["id"], usage, chunks[-1]["kvfabric"])

    def served(self, before, id, usage, receipt):
        grown = eventually(lambda: self._grown_by_a_request(before))
        decision, tokens = self.last_decision(), prompt_tokens_in(usage)
        assert decision["prompt_tokens"] == grown["prompt_tokens_total", None] == tokens
        assert (decision["decode"], receipt["fallbacks"]) == (receipt["decode"], [])
        hit = sum(receipt["hits"].values())
        assert cached_in(usage) == grown["cached_tokens_total", None] == hit
        (known_by,) = [label for name, label in grown if name == "prompts_total"]
        wrong = grown["prompt_disagreement_tokens_total", None]
        assert grown["prompt_disagreements_total", known_by] == bool(wrong)
        expected = decision["cached_tokens"]
        return Served(
            id, receipt["decode"], tokens, receipt["hits"], usage, expected, known_by, wrong
        )

    def _grown_by_a_request(self, before):
        grown = self.counters() - before
        return grown if grown["prompt_tokens_total", None] else None

    def places(self, **named):
        """Return how many tokens of a prompt each worker's pool and tier hold."""
        locations = self.cache.lookup(**named)["locations"]
        return {(each["worker"], each["tier"]): each["tokens"] for each in locations}


def prompt_tokens_in(usage):
    cached = ("cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage.get(name) or 0 for name in ("prompt_tokens", "input_tokens", *cached))


def whole(tokens, size=BLOCK):
    return tokens - tokens % size


@pytest.fixture(scope="module")
def routers(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("agent"))
    ports = {free_port(): free_port() for _ in range(2)}
    settings = {
        "router": ",".join(f"127.0.0.1:{control}" for control in ports.values()),
        "memory": POOL_TOKENS * TOKEN_BYTES,
        "host_cache": TIER_TOKENS * TOKEN_BYTES,
    }
    with contextlib.ExitStack() as running:
        for port, control in ports.items():
            flags = ["--model", model, "--port", port, "--control-port", control]
            running.enter_context(Command("router", "--engine", "vllm", *flags, env=ENV))
        servers = [
            running.enter_context(vllm(model, "kv_both", *FLAGS, id=name, env=ENV, **settings))
            for name in WORKERS
        ]
        for server in servers:
            server.wait_until_healthy()
        clients = [Router(port, model) for port in ports]
        for client in clients:
            client.wait_for(*WORKERS, timeout=START_S)
        yield clients


@pytest.fixture
def router(routers):
    return routers[0]


@pytest.fixture
def other(routers):
    return routers[1]


@pytest.fixture
def seed(request):
    """No two tests share more of a prompt than its template's start."""
    return request.node.name


# ---- what the router expects ----


def assert_repeat_hits(router, session, first):
    again = router.send(session, stream=session.maybe())
    assert (again.known_by, again.wrong_tokens, again.tokens) == ("repeat", 0, first.tokens)
    assert again.hit >= whole(first.tokens - 1) and again.was_expected, again


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_router_expects_exactly_the_hit_of_each_short_turn(router, seed, api, template):
    session = api(seed, template)
    for _ in range(6):
        if len(json.dumps(session.body())) >= RECOGNISED_BYTES:  # The template is part of it.
            break
        turn = router.send(session, stream=session.maybe())
        assert turn.wrong_tokens == 0 and turn.was_expected, turn
        assert_repeat_hits(router, session, turn)
        session.go_on()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_long_turn_hits_as_expected_or_its_disagreement_is_counted(router, seed, api, template):
    session = api(seed, template, opening_bytes=LONG)
    before = first = router.send(session)
    for step in (session.use_tools, session.use_tools, session.converse, session.use_tools):
        step()
        turn = router.send(session, stream=session.maybe())
        assert turn.known_by == "earlier_turn"
        # A new question has some templates drop the thoughts before it. Others rewrite only the
        # generation prompt, which may have ended a block.
        assert turn.wrong_tokens <= BLOCK or step == session.converse, turn
        unchanged = whole(before.tokens) - turn.wrong_tokens
        assert turn.hit == min(turn.expected, unchanged) >= whole(first.tokens) - BLOCK, turn
        assert_repeat_hits(router, session, turn)
        before = turn


def test_a_turn_is_recognised_though_its_marker_has_moved(router, seed):
    session = Messages(seed, opening_bytes=LONG)
    before = router.send(session)
    for _ in range(3):
        session.answer(session.text())
        session.messages.append({"role": "user", "content": session.text()})
        turn = router.send(session)
        assert (turn.known_by, turn.hit) == ("earlier_turn", turn.expected)
        assert router.cache.explain(request_id=turn.id)["previous_request_id"] in before.id
        before = turn


def test_a_late_developer_message_that_vllm_moves_to_the_start_is_counted(router, seed):
    session = Chat(seed, "llama3_1", opening_bytes=LONG)
    first = router.send(session)
    session.converse(reminds=True)
    moved = router.send(session)
    assert moved.expected == whole(first.tokens)
    assert moved.hit == moved.expected - moved.wrong_tokens < 1000
    session.use_tools()
    turn = router.send(session)
    assert (turn.hit, turn.expected) == (whole(moved.tokens),) * 2


@pytest.mark.parametrize("size", [2000, LONG])
def test_an_answer_that_is_sent_back_hits_too(router, seed, size):
    session = Chat(seed, opening_bytes=size)
    word = router.http.post("/tokenize", json={"prompt": " lighthouse"}).json()["tokens"][-1]
    first = router.send(session, max_tokens=400, allowed_token_ids=[word])
    session.answer(" lighthouse" * 400)
    session.ask(session.text())
    eventually(lambda: router.cache.lookup(**session.body())["cached_tokens"] > first.tokens + 200)
    turn = router.send(session)
    answered = whole(first.tokens + 399)
    # A long turn is not rendered, and so the router knows only the prompt before.
    assert (turn.expected, turn.wrong_tokens) == (
        answered if size < LONG else whole(first.tokens),
        0,
    )
    assert turn.hit == (answered if turn.worker == first.worker else turn.expected)


@pytest.mark.parametrize("api", APIS)
def test_a_long_session_hits_through_either_router(routers, seed, api):
    session = api(seed, opening_bytes=LONG)
    turns = [routers[0].send(session)]
    for router in (*routers[::-1], *routers[::-1]):
        session.use_tools()
        turn = router.send(session)
        # Each router goes by the last turn that it has seen itself.
        assert turn.hit >= turn.expected >= whole(turns[-2:][0].tokens) - BLOCK, turn
        assert turn.wrong_tokens == 0
        turns.append(turn)
    assert [each.known_by for each in turns] == ["renderer"] * 2 + ["earlier_turn"] * 3


# ---- retention ----

SESSION_HEADER = "X-Session-ID"


def turn_over(router):
    """Give each worker more new prompts than its pool or its tier can hold."""
    for worker in router.workers().values():
        for _ in range(max(POOL_TOKENS, TIER_TOKENS) // 2048 + 4):
            body = {"prompt": random_prompt(2049, secrets.randbits(32)), "max_tokens": 1}
            router.http.post(f"{worker['url']}/v1/completions", json=body).raise_for_status()


def through_sdk(router, session, **hints):
    """Send the session as its API's own client does."""
    router.wait_for_reports()
    before = router.counters()
    body = session.body() | {"model": router.model} | hints
    body["extra_body"] = {"temperature": body.pop("temperature")}
    if isinstance(session, Messages):
        with anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0) as client:
            answer = client.messages.create(**body)
    elif isinstance(session, Chat):
        answer = router.openai.chat.completions.create(**body)
    else:
        answer = router.openai.responses.create(**body)
    return router.served(before, answer.id, answer.usage.model_dump(), answer.kvfabric)


def test_only_a_retained_session_hits_after_a_pause_that_turns_the_tier_over(router, seed):
    def case(api, marker=None, **hints):
        session = api(f"{seed} {marker} {hints}")
        session.marker = marker
        session.use_tools()
        return session, hints

    retained = [
        case(Messages, {"type": "ephemeral"}),
        case(Messages, {"type": "ephemeral", "ttl": "1h"}),
        case(Messages, extra_headers={SESSION_HEADER: "messages"}),
        case(Chat, prompt_cache_key="chat"),
        case(Chat, prompt_cache_retention="24h"),
        case(Chat, extra_headers={SESSION_HEADER: "chat by header"}),
        case(Responses, prompt_cache_key="responses", prompt_cache_retention="24h"),
        case(Responses, extra_headers={SESSION_HEADER: "responses by header"}),
    ]
    cases = [*retained, *map(case, APIS)]
    router.cache.clear(all=True)  # Other tests' sessions may have retained all that a tier grants.
    firsts = [through_sdk(router, session, **hints) for session, hints in cases]
    for first, period in zip(firsts, ("5m", "1h"), strict=False):
        written = first.usage["cache_creation"][f"ephemeral_{period}_input_tokens"]
        assert written == first.usage["cache_creation_input_tokens"]
        assert written == whole(first.tokens) - first.hit
    stored = {"store": True, "prompt_cache_key": "stored"}
    agent = Responses(seed)
    previous = through_sdk(router, agent, **stored)
    turn_over(router)

    for first, (session, hints) in zip(firsts, cases, strict=True):
        held = router.places(request_id=first.id)
        session.use_tools()
        turn = through_sdk(router, session, **hints)
        if (session, hints) in retained:
            kept = whole(first.tokens, CHUNK)
            assert held == {(first.worker, "host"): kept}, hints
            # The other worker may be chosen, and then reads that tier through its peer.
            assert turn.hits == {"host" if turn.worker == first.worker else "peer": kept}, hints
            assert turn.expected == kept
        else:
            assert (held, turn.hits) == ({}, {})
    agent.messages = [{"role": "user", "content": "Go on"}]
    turn = through_sdk(router, agent, previous_response_id=previous.id, **stored)
    assert turn.hits == {"host": whole(previous.tokens, CHUNK)}


# ---- the controller ----


@pytest.mark.parametrize("api", APIS)
def test_the_controller_finds_the_body_of_each_api(router, other, seed, api):
    session = api(seed, "gemma4")
    for _ in range(3):
        session.go_on()
    turn = router.send(session)
    found = other.cache.lookup(model=router.model, stream=True, **session.body())
    assert (found["tokens"], found["cached_tokens"]) == (turn.tokens, whole(turn.tokens))


@pytest.mark.parametrize("api", APIS)
def test_a_changed_timestamp_is_explained_by_either_id(router, other, seed, api):
    session, name = api(seed), secrets.token_hex()
    session.system += " It is 2027-01-02 06:00:01."
    router.send(session, prompt_cache_key=name)
    session.system = session.system.replace("06:00:01", "06:00:47")
    session.use_tools()
    turn = other.send(session, prompt_cache_key=name)
    for named in ({"session_id": name}, {"request_id": turn.id}):
        explained = router.cache.explain(**named)
        assert (explained["difference"], explained["cached_tokens"]) == ("timestamp", turn.hit)
        assert whole(explained["first_difference"]) == turn.hit
        assert (explained["this"][:2], explained["other"][:2]) == ("47", "01")
    printed = kvfabric("cache", "explain", "--session-id", name, "--url", router.url).stdout
    assert "A date or time differs" in printed


def test_an_id_is_enough_to_prefetch_pin_and_release(router, other, seed):
    def cache(action, kind):
        """Ask the router that has not served it."""
        done = kvfabric("cache", action, f"--{kind}-id", ids[kind], "--url", other.url, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def places(kind):
        return other.places(**{f"{kind}_id": ids[kind]})

    def is_kept(kind):
        locations = other.cache.lookup(**{f"{kind}_id": ids[kind]})["locations"]
        return tuple(any(each.get(how) for each in locations) for how in ("pinned", "retained_s"))

    router.cache.clear(all=True)
    turns = {
        kind: router.send(Chat(f"{seed} {kind}"), prompt_cache_key=f"by {kind}")
        for kind in ("session", "request")
    }
    ids = {"session": "by session", "request": turns["request"].id}
    turn_over(router)
    for kind, turn in turns.items():
        assert places(kind) == {(turn.worker, "host"): whole(turn.tokens, CHUNK)}
        fetched = cache("prefetch", kind)["cached_tokens"]
        assert fetched == places(kind)[turn.worker, "pool"] == whole(turn.tokens)
        other.cache.prefetch(**{f"{kind}_id": ids[kind]}, ttl=5000)
        locations = other.cache.lookup(**{f"{kind}_id": ids[kind]})["locations"]
        assert max(each.get("retained_s") or 0 for each in locations) > 4000
    pins = {kind: cache("pin", kind)["pins"] for kind in turns}
    turn_over(router)
    for kind, turn in turns.items():
        (pin,) = pins[kind]
        assert pin["tokens"] == places(kind)[turn.worker, "pool"] == whole(turn.tokens)
        assert is_kept(kind) == (True, True)
        assert [each["name"] for each in cache("release", kind)["pins"]] == [pin["name"]]
        assert is_kept(kind) == (False, False)


# ---- stored responses ----


@pytest.mark.parametrize("chooses_id", [False, True])
def test_a_previous_response_is_found_through_either_router(routers, seed, chooses_id):
    words = Responses(seed)

    def respond(router, text, **more):
        before = router.counters()
        response = router.openai.responses.create(
            model=router.model, input=text, max_output_tokens=4, **more
        )
        return router.served(before, response.id, response.usage.model_dump(), response.kvfabric)

    naming = {"request_id": secrets.token_hex()} if chooses_id else {}
    before = respond(routers[0], words.text(LONG), extra_body=naming)
    worker = before.worker
    for router in (routers[1], *routers):
        turn = respond(router, words.text(2000), previous_response_id=before.id)
        assert turn.worker == worker and turn.tokens > before.tokens + 300
        assert turn.hit >= whole(before.tokens)
        for each in routers:
            assert each.openai.responses.retrieve(turn.id).usage.model_dump() == turn.usage
        before = turn

    # Only the other worker then has the KV, which would draw any other request there.
    (elsewhere,) = set(WORKERS) - {worker}
    routers[0].cache.prefetch(request_id=before.id, worker=elsewhere)
    routers[0].cache.clear(all=True, worker=worker)
    turn = respond(routers[1], "Go on", previous_response_id=before.id)
    assert (turn.worker, turn.hits) == (worker, {})


def test_a_response_that_nobody_has_is_not_found(router):
    with pytest.raises(openai.NotFoundError, match="no stored response"):
        router.openai.responses.retrieve("resp_none")
    with pytest.raises(openai.NotFoundError, match="no stored response"):
        router.openai.responses.create(model=router.model, input="Hi", previous_response_id="none")


def test_a_stored_stream_is_fetched_from_any_event_on(router, other, seed):
    options = {"model": router.model, "input": seed, "max_output_tokens": 8}
    events = list(router.openai.responses.create(background=True, stream=True, **options))
    fetched = list(
        other.openai.responses.retrieve(events[0].response.id, stream=True, starting_after=2)
    )
    assert [each.type for each in fetched] == [each.type for each in events[3:]]
    assert fetched[-1].response == events[-1].response
    with pytest.raises(openai.BadRequestError, match="both background and stream"):
        other.openai.responses.retrieve(router.openai.responses.create(**options).id, stream=True)


def test_background_responses_are_cancelled_and_one_that_waited_is_collected(router, other, seed):
    create, responses = router.openai.responses.create, other.openai.responses
    first = create(model=router.model, input=Responses(seed).text(3000), max_output_tokens=2)
    options = {"model": router.model, "previous_response_id": first.id, "background": True}
    endless = [create(input="Go on", **options, **ENDLESS) for _ in range(RUNNING)]
    waiting = create(input="Why?", max_output_tokens=4, **options)
    assert responses.retrieve(waiting.id).status == "queued"
    assert {responses.cancel(each.id).status for each in endless} == {"cancelled"}
    usage = eventually(lambda: responses.retrieve(waiting.id).usage)
    assert usage.input_tokens_details.cached_tokens >= whole(first.usage.input_tokens) > 0
    assert {responses.retrieve(each.id).status for each in endless} == {"cancelled"}
    router.wait_until_idle()
