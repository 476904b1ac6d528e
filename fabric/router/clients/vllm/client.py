"""Preparing requests for vLLM, and forwarding those that need no handoff."""

import secrets

import msgspec
import pydantic
import xxhash

from kvfabric.base.http import HttpClient, HttpError
from kvfabric.control.messages import Prompt
from kvfabric.router.clients.protocol import ApiRequest
from kvfabric.router.clients.vllm.call import VllmCall
from kvfabric.router.clients.vllm.resumption import is_batch
from kvfabric.router.clients.vllm.upstream import check_status
from kvfabric.router.errors import ApiError, EngineFailed, bad_request, no_decoder
from kvfabric.router.generation import Generation
from kvfabric.router.membership import Cluster
from kvfabric.router.prompts import Prompts
from kvfabric.router.schema import Json, parse_json

FORWARD_TIMEOUT_S = 600
_PATHS_WITH_PREFIX_CACHE = ("/v1/embeddings", "/v1/score", "/v1/rerank")
_FLAG = pydantic.TypeAdapter(bool)


class VllmClient:
    """The `EngineClient` of vLLM. It leaves checking a request to vLLM, so every option works."""

    def __init__(self, cluster: Cluster, prompts: Prompts, http: HttpClient) -> None:
        self._cluster = cluster
        self._prompts = prompts
        self._http = http

    async def prepare(self, request: ApiRequest) -> VllmCall:
        """Scope the request to its tenant, and work out what placement needs to know."""
        fields = request.fields
        _refuse_transfer_params(fields)
        salt = fields.get("cache_salt")
        if salt is not None and not isinstance(salt, str):
            raise bad_request("cache_salt must be a string.", "cache_salt")
        if fields.get("stream") is not None:
            fields["stream"] = _read_flag(fields, "stream")
        lossy = fields.pop("allow_lossy_cache", False) is True
        adapter = self._cluster.adapter_named(fields.get("model"))
        prompt = Prompt(await self._guess_tokens(fields), salt, request.tenant, lossy, adapter)
        folded_salt = prompt.folded_salt()
        if folded_salt:
            fields["cache_salt"] = folded_salt

        # vLLM knows the answer's limit and refuses one that is too high, so we ask for the least.
        generation = Generation(
            secrets.token_hex(12), prompt, max_tokens=1, arrival_time=request.arrival_time
        )
        generation.variant = self._variant_of(fields)
        if is_batch(fields):
            generation.can_hand_off = False
            generation.record_fallback("recomputed, because a batch of prompts is not handed over")
        return VllmCall(self._cluster, self._http, request, generation)

    async def list_models(self, headers: dict[str, str]) -> list[Json]:
        """Ask a decoder, which also knows the model's aliases and adapters."""
        content = await self._ask_any_decoder("GET", "/v1/models", None, headers)
        return list(parse_json(content)["data"])

    async def forward(
        self, path: str, body: bytes, headers: dict[str, str], tenant: str | None
    ) -> bytes:
        """Pass the request to a decoder, with a salt that keeps tenants' prefixes apart."""
        if "multipart" not in headers.get("content-type", ""):
            fields = parse_json(body)
            _refuse_transfer_params(fields)
            if tenant and path in _PATHS_WITH_PREFIX_CACHE:
                salt = Prompt([], str(fields.get("cache_salt")), tenant).folded_salt()
                body = msgspec.json.encode(fields | {"cache_salt": salt})
        return await self._ask_any_decoder("POST", path, body, headers)

    def _variant_of(self, fields: Json) -> str:
        """Hash the adapter and the media, which vLLM tells prompts of the same tokens apart by."""
        extras = _media_in(fields.get("messages"))
        if not self._cluster.is_base_model(fields.get("model")):
            extras.append(fields["model"])
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(extras)) if extras else ""

    async def _guess_tokens(self, fields: Json) -> list[int]:
        """Tokenize the prompt for placement alone. One that we cannot read is placed as empty."""
        longest_prompt = self._cluster.longest_context - 1
        try:
            tokens = await self._prompts.tokens_of(fields)
        except ApiError:
            return []
        return tokens[:longest_prompt]

    async def _ask_any_decoder(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> bytes:
        """Return the answer of the least busy decoder that gives one."""
        failures = []
        for worker in sorted(self._cluster.decoders(), key=lambda worker: len(worker.jobs)):
            url = f"{worker.info.url}{path}"
            try:
                response = await self._http.request(
                    method,
                    url,
                    body=body,
                    headers=headers | worker.info.headers,
                    timeout=FORWARD_TIMEOUT_S,
                )
                check_status(response)
            except (HttpError, EngineFailed) as error:
                failures.append(f"{worker.info.id} failed: {error}")
            else:
                return response.body
        raise no_decoder(failures)


def _media_in(messages: object) -> list[object]:
    """Return the parts of the messages that are not text."""
    media: list[object] = []
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list):
            media += [part for part in content if isinstance(part, dict) and "text" not in part]
    return media


def _read_flag(fields: Json, name: str) -> bool:
    """Read a flag as vLLM does, for which "true" and 1 are true as well."""
    try:
        return _FLAG.validate_python(fields[name])
    except pydantic.ValidationError:
        raise bad_request(f"{name} must be true or false.", name) from None


def _refuse_transfer_params(fields: Json) -> None:
    """With these, a client could have a worker read KV from an address of the client's choice."""
    for holder in (fields, fields.get("vllm_xargs")):
        if isinstance(holder, dict) and holder.get("kv_transfer_params") is not None:
            raise bad_request(
                "The router sets kv_transfer_params itself. Leave them out.",
                "kv_transfer_params",
                "unsupported_parameter",
            )
