"""Why a request or one of its attempts failed."""

from typing import Any

from kvfabric.base.errors import KVFabricError

CLIENT_LEFT = 499
"""The status that is counted for a request whose client hung up, as in nginx."""
MEDIA_REFUSAL = "The controller names a prefix by its tokens, which do not name images or audio."


class EngineFailed(KVFabricError):
    """One attempt failed through no fault of the request, so another worker may well succeed."""


class AnswerDiverged(KVFabricError):
    """The decoder that took over a stream has not repeated what the client already has of it."""


class ApiError(KVFabricError):
    """The request is over, and its client gets this error in OpenAI's shape."""

    is_in_stream = False
    """Such an error is sent as an event under the status 200, even if it is the stream's first."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers or {}
        if status in (429, 503):  # Trying again can help.
            self.headers["retry-after"] = str(retry_after)
        if status == 401:
            self.headers.setdefault("www-authenticate", "Bearer")

    def body(self) -> dict[str, Any]:
        """Return the JSON body of the error response."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def bad_request(message: str, param: str | None = None, code: str | None = None) -> ApiError:
    """Make the 400 for a request that is wrong in itself."""
    return ApiError(400, message, param=param, code=code)


def context_exceeded(size: str, context: int) -> ApiError:
    """Make the 400 for a request that does not fit the model. `size` says how large it is."""
    return bad_request(
        f"This model's maximum context length is {context} tokens, but {size}. "
        "Shorten the prompt or lower max_tokens.",
        "prompt",
        "context_length_exceeded",
    )


def unknown_model(name: object, *served: str) -> ApiError:
    """Make the 404 for a request that names a model other than those `served`."""
    listed = ", ".join(map(repr, served))
    message = f"The model {str(name)[:200]!r} does not exist. This server has {listed}."
    return ApiError(404, message, param="model", code="model_not_found")


def no_decoder(causes: list[str]) -> ApiError:
    """Make the 503 for a request that no decoder is left for, with what went wrong so far."""
    listed = "".join(f" {cause}." for cause in causes)
    return ApiError(503, f"No decode worker can take the request.{listed}")
