"""Counting a prompt in the pieces that a tier keeps."""

from msgspec.structs import replace

from kvfabric.control.messages import Prompt
from kvfabric.router.members import Member
from kvfabric.router.schema import Json
from kvfabric.scheduler.scheduler import POOL


def most_tokens(places: list[Json]) -> int:
    """Return the length of the longest prefix that any of the places holds."""
    return max((place["tokens"] for place in places), default=0)


def piece_size(worker: Member, tier: str) -> int:
    """Return the tokens in one entry of the tier: a block in the pool, and a chunk below it."""
    return worker.info.block_tokens if tier == POOL else worker.info.chunk_tokens


def whole_pieces(prompt: Prompt, tokens: int, worker: Member, tier: str) -> tuple[Prompt, int]:
    """Cut the prompt to the tier's whole pieces within its first `tokens`, and count their tokens.

    With a drafter the prompt also keeps the lookahead, which names the last piece.
    """
    scope = worker.info.scope
    known = min(tokens + scope.lookahead, len(prompt.tokens))
    count = scope.named_tokens(known, piece_size(worker, tier))
    return replace(prompt, tokens=prompt.tokens[: count + scope.lookahead]), count
