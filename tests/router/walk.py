"""Planting marked prompts, and then calling every route as someone who must not find them."""

import json
import secrets

from tests.support import eventually

JSON_FOR_VLLM = (
    "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/v1/embeddings", "/classify",
    "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank", "/tokenize", "/detokenize",
)  # fmt: skip
_AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
_ACTIONS = (
    "lookup", "list", "explain", "ingest", "prefetch", "pin", "compress", "move", "unpin",
    "release", "clear",
)  # fmt: skip

ROUTES = {
    "ANYONE": ["GET /live", "GET /health", "GET /", "GET /dashboard*"],
    "CLIENTS": [
        "GET /v1/models",
        "GET /v1/models/*",
        "GET /v1/responses/*",
        "POST /v1/responses/*/cancel",
        "POST /v1/completions",
        "POST /v1/chat/completions",
        *(f"POST {path}" for path in (*JSON_FOR_VLLM, *_AUDIO)),
    ],
    "SCRAPERS": ["GET /metrics"],
    "TENANTS": [f"POST /cache/{action}" for action in _ACTIONS],
    "ADMINS": [
        *("GET /status", "GET /overview", "GET /decisions"),
        *("POST /links/probe", "POST /pools", "POST /drain"),
    ],
}
"""Whom each route is for. `test_every_route_is_classified` holds the router to this."""

OPEN_TO_LINKS = ["SCRAPERS", "GET /v1/models", "GET /v1/models/*", "GET /v1/responses/*"]
OPENING = "Every prompt here begins in this way. "


class Planted:
    """One owner's served prompt and pinned prompt. `admin` and `owner` are httpx clients."""

    def __init__(self, admin, owner, tenant=None, salt=None):
        self._admin, self._owner = admin, {"tenant": tenant, "cache_salt": salt}
        self.mark = secrets.token_hex(4)
        self.prompt, pinned = (f"{OPENING}{n}{f' {self.mark}' * 12}" for n in range(2))
        self.name, self.client_id = "a name to guess", "an id to guess"
        body = {"prompt": self.prompt, "cache_salt": salt, "max_tokens": 1}
        answer = owner.post("/v1/completions", json=body, headers={"x-request-id": self.client_id})
        self.id = answer.json()["id"]
        for name in (self.name, self.mark):
            self._manage("pin", prompt=pinned, name=name)
        for worker in admin.get("/status").json()["workers"]:  # Then no save is still on its way.
            self._manage("clear", older_than=1e6, worker=worker["id"])
        eventually(lambda: self._manage("lookup", prompt=self.prompt)["cached_tokens"])
        self.keys = sorted({entry["key"] for entry in self._manage("list")["entries"]})
        assert self.mark in self._manage("explain", prompt=f"{OPENING}0 {'?' * 20}")["other"]
        self.marks = [self.mark, self.id[-8:], *self.keys, *filter(None, [tenant, salt])]

    def _manage(self, action, **fields):
        response = self._admin.post(f"/cache/{action}", json=self._owner | fields)
        assert response.status_code == 200, response.text
        return response.json()

    def state(self):
        listed, status = self._manage("list"), self._admin.get("/status").json()
        entries = {
            (each["worker"], each["tier"], each["key"], each["codec"], each["pinned"])
            for each in listed["entries"]
            if each["key"] in self.keys
        }
        pins = [pin for pin in listed["pins"] if pin["name"] in (self.name, self.mark)]
        workers = [(each["id"], each["draining"]) for each in status["workers"]]
        return entries, pins, workers, status["wanted"]

    def bodies_for(self, path):
        """Each thing that could be known or guessed of the prompts, in the route's own fields."""
        guess = f"{OPENING}0 is not how it goes on, though it is as long as one chunk is."
        if path == "/v1/chat/completions":
            return [{"messages": [{"role": "user", "content": guess}], "max_tokens": 1}]
        if not path.startswith("/cache/"):
            worker = self.state()[2][0][0] if path == "/drain" else None
            special = {"/pools": {"decode": 2}, "/drain": {"worker": worker}}
            return [special.get(path, {"prompt": guess, "max_tokens": 1})]
        prefixes = [{"prompt": guess}, {"prompt": OPENING}, *({"key": key} for key in self.keys)]
        extra = {
            "move": {"to_tier": "host"},
            "compress": {"codec": "int8"},
            "ingest": {"pin": True},
        }
        more = extra.get(path.removeprefix("/cache/"), {})
        return [
            *(prefix | more for prefix in prefixes),
            {"key": self.keys[0], "other": {"prompt": "?"}},
            {"prompt": guess, "name": self.name} | more,
            *({"request_id": name} for name in (self.id, self.id[-8:], self.client_id)),
            {"name": self.name},
            {"all": True, "tenant": self._owner["tenant"]},
            {"older_than": 0},
            {"all": True},
        ]


def walk(planted, client, admitted, salt=None, known=()):
    """Call every route. Only those of the `admitted` audiences, or those named, may let us in."""
    before = planted.state()
    for audience, routes in ROUTES.items():
        for route in routes:
            method, path = route.replace("/*", "/x").replace("*", ".js").split()
            for body in planted.bodies_for(path) if method == "POST" else [None]:
                if salt and body and audience != "ADMINS":
                    body |= {"cache_salt": salt}
                response = client.request(method, path, json=body)
                seen = f"{route} {body}: {response.status_code} {response.text}"
                if {audience, route}.isdisjoint(["ANYONE", *admitted]):
                    assert response.status_code in (401, 403), seen
                elif audience != "TENANTS":  # A tenant is also refused what it names of another's.
                    assert response.status_code not in (401, 403), seen
                assert response.status_code < 500, seen
                shown = response.text + str(response.headers.items())
                unknown = [m for m in planted.marks if m not in json.dumps([body, known])]
                assert [mark for mark in unknown if mark in shown] == [], seen
                assert "another salt" not in shown and "another cache_salt" not in shown, seen
                if response.status_code == 200 and "/cache/explain" in route:
                    assert "request_id" not in body and "other" not in response.json(), seen
    assert planted.state() == before
