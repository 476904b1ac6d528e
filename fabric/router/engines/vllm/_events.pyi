"""Looking into vLLM's server-sent events without parsing them."""

def plain(event: bytes, hides_token_ids: bool, /) -> bytes | None:
    """Return an event as the client gets it, or None unless it is one whole, ordinary chunk.

    The event ends in its blank line. An ordinary chunk has no finish reason, no usage and no empty
    delta.
    """
