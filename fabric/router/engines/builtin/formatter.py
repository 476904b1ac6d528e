"""Putting the built-in engine's text into OpenAI's response objects."""

import time

from kvfabric.router.api.schema import ChatBody, CompletionBody, Json
from kvfabric.router.generation import Generation


class Formatter:
    """Makes the chunks of one answer, in the order in which they are sent."""

    def __init__(self, body: CompletionBody | ChatBody, generation: Generation, model: str) -> None:
        self.is_streamed = body.stream
        self._body = body
        self._prompt_tokens = generation.prompt.tokens
        self._is_chat = isinstance(body, ChatBody)
        self._is_first = True
        if not self._is_chat:
            kind = "text_completion"
        elif body.stream:
            kind = "chat.completion.chunk"
        else:
            kind = "chat.completion"
        self._envelope: Json = {
            "id": generation.id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def chunk(self, text: str, tokens: list[int], finish_reason: str | None = None) -> Json:
        """Make a response object with one choice."""
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": finish_reason}
        chunk = self._envelope | {"choices": [choice]}
        if self._is_chat:
            role = {"role": "assistant"} if self._is_first else {}
            choice["delta" if self.is_streamed else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
            if self._is_first:
                holder = chunk if self._is_chat else choice  # as in vLLM
                holder["prompt_token_ids"] = self._prompt_tokens
        self._is_first = False
        return chunk

    def final_chunks(
        self, texts: list[str], tokens: list[int], finish_reason: str | None
    ) -> list[Json]:
        """Make the end of the answer, given all of its tokens and the text of each."""
        usage = {
            "prompt_tokens": len(self._prompt_tokens),
            "completion_tokens": len(tokens),
            "total_tokens": len(self._prompt_tokens) + len(tokens),
        }
        if self.is_streamed:
            last = self.chunk(texts[-1], tokens[-1:], finish_reason)
        else:
            last = self.chunk("".join(texts), tokens, finish_reason)
        options = self._body.stream_options
        if options is not None and options.include_usage:
            return [last, self._envelope | {"choices": [], "usage": usage}]
        return [last | {"usage": usage}]
