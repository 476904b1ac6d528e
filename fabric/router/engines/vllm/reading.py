"""What the router expects a request's prompt to be, before vLLM has seen it.

It never builds a chat's prompt itself. A long session's next turn is recognised by its messages,
and expected to begin as the turn before did. Any other chat is rendered by vLLM. Either way the
decoder then says what the prompt really was, and that is what the router remembers.
"""

import contextlib
import logging
from typing import NamedTuple

from kvfabric.base.sizes import KIB
from kvfabric.control.routing import seen_prompt
from kvfabric.kv.keys import pack_tokens
from kvfabric.router.api.schema import COMPLETION_PATH, Json
from kvfabric.router.engines.protocol import ApiRequest
from kvfabric.router.engines.vllm.fields import encode_bulk
from kvfabric.router.engines.vllm.fingerprints import Lineage, lineage_of
from kvfabric.router.engines.vllm.renderer import Renderer
from kvfabric.router.errors import ApiError
from kvfabric.router.generation import Generation, KnownBy
from kvfabric.router.sessions.prefixes import Prefixes
from kvfabric.router.sessions.tokens import PagedTokens
from kvfabric.router.sessions.turns import Turn, Turns
from kvfabric.router.text.prompts import Prompts, only_one
from kvfabric.router.workers.cluster import Cluster

log = logging.getLogger(__name__)

RECOGNISED_BYTES = 32 * KIB
"""A smaller turn is rendered even if it is recognised. That is exact, and takes milliseconds."""
_BYTES_A_TOKEN = 4
_RENDER_S = 2.0
_RENDERED_BYTES_PER_S = 200_000
"""A render that is this late is given up, and the request placed by what is known."""
_SHAPING_FIELDS = ("truncate_prompt_tokens", "add_special_tokens", "suffix", "prompt_embeds")
"""With none of these, a completion's tokens are those of its text."""


class Shape(NamedTuple):
    """Says which ways of reading a request are open."""

    is_single: bool
    """False for a batch of prompts, and for a prompt of embeddings."""
    has_media: bool
    """Such a request is not rendered, since a worker would fetch and process each medium."""
    media_bytes: int
    is_stored: bool
    """True if it goes on from a response that only one decoder has."""


class PromptReader:
    """Gives a generation the tokens to place it by, at the least cost."""

    def __init__(
        self, cluster: Cluster, prompts: Prompts, turns: Turns, renderer: Renderer
    ) -> None:
        self._cluster = cluster
        self._prompts = prompts
        self._turns = turns
        self._renderer = renderer

    async def read(self, request: ApiRequest, generation: Generation, shape: Shape) -> None:
        """Set what the generation expects. The request's large fields are encoded meanwhile."""
        fields = request.fields
        plain = plain_prompt(request.path, fields) if shape.is_single else None
        is_long_text = isinstance(plain, str) and len(plain) >= RECOGNISED_BYTES
        is_chat = request.path != COMPLETION_PATH
        if is_long_text or is_chat:
            lineage = lineage_of(request.path, fields, self._cluster.model, generation.prompt)
            self._recognise(lineage, generation, shape)
            # A text's fingerprint leaves out its last, partial piece, which may differ.
            if is_long_text and generation.known_by is KnownBy.REPEAT:
                generation.expect(generation.prefixes, KnownBy.EARLIER_TURN)
        encode_bulk(fields)
        if isinstance(plain, list):
            with contextlib.suppress(TypeError, OverflowError):  # vLLM says what is wrong.
                self._expect(generation, pack_tokens(plain), KnownBy.TOKENIZER)
        elif generation.known_by is not KnownBy.REPEAT and not self._may_trust(generation):
            if plain is not None and self._prompts.has_tokenizer:
                await self._tokenize(plain, generation)
            elif (packed := await self._render(request, generation, shape)) is not None:
                self._expect(generation, packed, KnownBy.RENDERER)
        generation.prompt_tokens = min(generation.prompt_tokens, self._cluster.longest_context - 1)

    def _recognise(self, lineage: Lineage, generation: Generation, shape: Shape) -> None:
        text_bytes = max(lineage.fingerprint.size - shape.media_bytes, 0)
        ours = generation.fingerprint = lineage.fingerprint._replace(size=text_bytes)
        generation.prompt_tokens += ours.size // _BYTES_A_TOKEN
        for digest in (ours.conversation, *lineage.earlier):
            turn = self._turns.of_conversation(digest)
            if turn is None or turn.fingerprint is None:
                continue
            is_whole = digest == ours.conversation
            if not is_whole:  # Even under another preamble it is the turn before, for `explain`.
                generation.earlier_id = generation.earlier_id or turn.request_id
            if turn.fingerprint.preamble == ours.preamble:
                generation.earlier_id = turn.request_id
                added = (ours.size - turn.fingerprint.size) // _BYTES_A_TOKEN
                expect_turn(generation, turn, None if is_whole else added)
                return

    def _may_trust(self, generation: Generation) -> bool:
        """Tell whether an earlier turn says enough, as it does if it is most of a long prompt."""
        if generation.known_by is not KnownBy.EARLIER_TURN or generation.fingerprint is None:
            return False
        known = len(generation.prefixes.tokens)
        added = generation.prompt_tokens - known
        cluster = self._cluster
        # Only its true length says whether a worker with a shorter context can take it.
        fits_all = known + added * _BYTES_A_TOKEN < cluster.shortest_context
        is_length_safe = fits_all or cluster.shortest_context == cluster.longest_context
        return generation.fingerprint.size >= RECOGNISED_BYTES and added <= known and is_length_safe

    async def _tokenize(self, text: str, generation: Generation) -> None:
        try:
            tokens = await self._prompts.tokens_of({"prompt": text}, generation.prompt)
        except ApiError as error:
            if error.status == 429:
                raise
        else:
            self._expect(generation, tokens.tobytes(), KnownBy.TOKENIZER)

    async def make_exact(
        self, request: ApiRequest, generation: Generation, shape: Shape, block_tokens: int
    ) -> None:
        """Render a request that has been placed, and count how far off its expected tokens were."""
        packed = await self._render(request, generation, shape)
        if packed is not None:
            expected = [page.digest for page in generation.prefixes.tokens.pages]
            generation.record_seen(seen_prompt(expected, packed, ()), block_tokens)

    async def _render(
        self, request: ApiRequest, generation: Generation, shape: Shape
    ) -> bytes | None:
        """Return the packed tokens that vLLM renders. A refusal is left to the real request."""
        if shape.has_media or shape.is_stored or not shape.is_single:
            return None
        timeout = _RENDER_S + request.size / _RENDERED_BYTES_PER_S
        try:
            return await self._renderer.render(
                request.path, request.fields, request.headers, timeout
            )
        except ApiError as error:
            log.debug("%s is placed without its tokens: %s", generation.id, error)
            return None

    def _expect(self, generation: Generation, packed: bytes, known_by: KnownBy) -> None:
        generation.expect(Prefixes(generation.prompt, PagedTokens.of(packed)), known_by)


def expect_turn(generation: Generation, turn: Turn, added: int | None) -> None:
    """Expect the turn's prompt and so many more tokens. With None, expect just that prompt."""
    known = turn.prefixes
    own = known.followed_by(known.tokens, len(known.tokens), known.media)
    generation.expect(own, KnownBy.REPEAT if added is None else KnownBy.EARLIER_TURN)
    generation.prompt_tokens += 0 if added is None else max(added, 1)


def plain_prompt(path: str, fields: Json) -> str | list[int] | None:
    """Return a completion's one text or list of token ids, if no option changes it."""
    if path != COMPLETION_PATH or any(fields.get(name) is not None for name in _SHAPING_FIELDS):
        return None
    prompt = only_one(fields.get("prompt"))
    return prompt if isinstance(prompt, str | list) else None
