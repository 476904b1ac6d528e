"""What the status of vLLM's response means for a request."""

from http import HTTPStatus
from urllib.parse import urlsplit

import msgspec

from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, EngineFailed
from kvfabric.router.http.client import WholeResponse


class EngineRefused(ApiError):
    """vLLM's own answer to a bad request, which the client gets as it is."""

    def __init__(self, response: WholeResponse) -> None:
        super().__init__(response.status, response.body[:1000].decode(errors="replace"))
        self._content = response.body

    def body(self) -> Json:
        """Return vLLM's error object, or wrap its text in one."""
        try:
            return msgspec.json.decode(self._content, type=Json)
        except msgspec.DecodeError:
            return super().body()


class RefusedInStream(EngineRefused):
    """vLLM checks a stream's sampling parameters only once it has answered 200."""

    is_in_stream = True


def error_of_event(content: bytes) -> EngineFailed | RefusedInStream:
    """Return what an error event means. Only the Messages API gives no status in it."""
    error = parse_answer(content).get("error")
    if isinstance(error, dict):
        status = 400 if error.get("type") == "invalid_request_error" else error.get("code")
        if isinstance(status, int) and 400 <= status < 500:
            return RefusedInStream(WholeResponse(status, content))
    return EngineFailed(content[:300].decode(errors="replace"))


def check_status(response: WholeResponse, url: str | None) -> None:
    """Raise EngineFailed if the server is at fault, and EngineRefused if the request is.

    The path of the server's `url` may be its secret, and its errors may quote a request's path.
    """
    if response.status < 400:
        return
    prefix = urlsplit(url or "").path.encode()
    response = WholeResponse(response.status, response.body.replace(prefix, b""))
    # A route that the model does not support gets 501, at every worker alike.
    if response.status >= 500 and response.status != HTTPStatus.NOT_IMPLEMENTED:
        raise EngineFailed(f"it answered {response.status}: {response.excerpt()}")
    raise EngineRefused(response)


def check_not_aborted(answer: Json) -> None:
    """Raise EngineFailed for an answer or chunk that vLLM has cut short, as at its exit."""
    choices = answer.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict) and choice.get("finish_reason") == "abort":
            raise EngineFailed("it aborted the request")


def parse_answer(content: bytes) -> Json:
    """Decode the JSON object that vLLM answered with."""
    try:
        return msgspec.json.decode(content, type=Json)
    except msgspec.DecodeError as error:
        raise EngineFailed(f"its answer is not JSON: {error}") from None
