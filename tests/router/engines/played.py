"""vLLM servers that a test plays: a token for each character, and a pool that forgets nothing."""

import asyncio
import json
import re
from collections import defaultdict

from aiohttp import web
from msgspec.structs import replace

from kvfabric.control.records import Receipt
from kvfabric.control.routing import Change, Expect, Loaded, Managed, Prompt, seen_prompt
from kvfabric.kv.keys import block_hints, pack_tokens

BLOCK_TOKENS = 16


def plain_template(body):
    """Like vLLM, it leaves out Claude Code's billing header."""
    system = [block for block in body.get("system", ()) if "billing" not in block["text"]]
    items = body.get("messages") or body.get("input") or body["prompt"]
    text = items if isinstance(items, str) else "".join(map(json.dumps, [*system, *items]))
    return re.sub(r"data:,\w+", "<image>", text)


class PlayedFleet:
    """Answers for all of its workers, each under its name."""

    def __init__(self, tokenizer):
        self._ids = {chr(code): tokenizer.backend.encode(chr(code)).ids[0] for code in range(128)}
        self.template = plain_template
        self.render_status = 200
        self.renders, self.bodies, self.managed, self.fetched = [], [], [], []
        self.stored = defaultdict(dict)
        self.tasks = []
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.workers = {}
        self._jobs = defaultdict(asyncio.Future)
        self._pools = defaultdict(set)
        self.app = web.Application(client_max_size=1 << 28)
        self.app.router.add_get("/{worker}/v1/responses/{id}", self._fetch)
        self.app.router.add_post("/{worker}/v1/responses/{id}/cancel", self._fetch)
        self.app.router.add_post("/{worker}/{path:.*}", self._post)

    def add(self, worker):
        self.workers[worker.info.id] = worker
        self.tasks.append(asyncio.create_task(self._take_jobs(worker)))

    def tokens_of(self, body):
        return list(map(self._ids.__getitem__, self.template(body)))

    async def _take_jobs(self, worker):
        while True:
            job = await worker.next_job()
            if isinstance(job, Expect):
                self._jobs[job.job].set_result(job)
            else:
                self.managed.append(job)
                worker.send(Managed(job.job, []))

    async def _post(self, request):
        name, path, body = *request.match_info.values(), await request.json()
        if path.endswith(("render", "tokenize")):
            self.renders.append(path)
            status = self.render_status if path.endswith("render") else 200
            if body.get("thinking", {}).get("budget_tokens", 0) >= body.get("max_tokens", 1):
                status = 400  # as vLLM answers
            field = "token_ids" if path.endswith("render") else "tokens"
            return web.json_response({field: self.tokens_of(body)}, status=status)
        self.bodies.append(body)
        await self.thawed.wait()
        tokens = self.tokens_of(body)
        if body.get("previous_response_id"):
            if body["previous_response_id"] not in self.stored[name]:
                return web.json_response({"error": {"message": "not here"}}, status=404)
            tokens = self.stored[name][body["previous_response_id"]] + tokens
        self.stored[name][body.get("request_id")] = tokens
        media = tuple(re.findall(r"data:,(\w{1,9})", json.dumps(body)))
        await self._run(self.workers[name], body["kv_transfer_params"]["kvfabric"], tokens, media)
        return web.json_response(self._answer(path, body.get("request_id"), tokens))

    def _answer(self, path, response_id, tokens):
        usage = {"prompt_tokens" if "completions" in path else "input_tokens": len(tokens)}
        if "responses" in path:
            usage["input_tokens_details"] = {"cached_tokens": len(tokens)}
        return {"id": response_id or f"answer-{len(self.bodies)}", "usage": usage}

    async def _run(self, worker, params, tokens, media):
        job, packed = await self._jobs[params["job"]], pack_tokens(tokens)
        root = Prompt([], **params["scope"]).scope(replace(worker.info.scope, media=media)).root()
        hints, pool = block_hints(root, packed, BLOCK_TOKENS), self._pools[worker]
        hit = BLOCK_TOKENS * len(pool.intersection(hints[: (len(tokens) - 1) // BLOCK_TOKENS]))
        pool.update(hints)
        worker.prefixes = {"pool": Change(type(hints)("q", pool).tobytes(), b"")}
        worker.report()
        receipt = Receipt(decode=worker.info.id, hits={"pool": hit} if hit else {})
        worker.send(Loaded(job.job, receipt, seen_prompt(job.expected, packed, media)))

    async def _fetch(self, request):
        name, response_id = request.match_info.values()
        self.fetched.append((name, request.method, dict(request.query)))
        if response_id not in self.stored[name]:
            return web.json_response({"error": {"message": "not here"}}, status=404)
        if request.query.get("stream"):
            return web.Response(text="event: a\ndata: {}\n\n", content_type="text/event-stream")
        tokens = self.stored[name][response_id]
        return web.json_response(self._answer("responses", response_id, tokens))
