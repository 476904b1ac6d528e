"""Confining an audio request, which is a form, to its tenant."""

import msgspec

from kvfabric.control.messages import SALT_IN_XARGS
from kvfabric.router.clients.vllm.fields import confine, read_flag
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.forms import Part
from kvfabric.router.schema import Json, parse_json


def texts_of(form: list[Part]) -> Json:
    """Return the fields that are not files. Of two with one name, vLLM takes the last."""
    texts = [part for part in form if part.filename is None]
    return {part.name: part.content.decode(errors="replace") for part in texts}


def confine_form(form: list[Part], tenant: str | None) -> list[Part]:
    """Return a form that reaches only the tenant's KV, or raise ApiError.

    vLLM's audio routes have no `cache_salt`. So the salt goes to our connector in `vllm_xargs`.
    """
    fields = texts_of(form)
    xargs = fields["vllm_xargs"] = _read_xargs(fields.get("vllm_xargs"))
    salt = confine(fields, tenant).folded_salt()
    if salt is not None:
        if read_flag(fields.get("use_beam_search") or False, "use_beam_search"):
            message = "vLLM cannot salt a beam search over audio. Leave use_beam_search out."
            raise bad_request(message, "use_beam_search", "unsupported_parameter")
        xargs[SALT_IN_XARGS] = salt
    confined = [part for part in form if part.name != "vllm_xargs"]
    if xargs:
        confined.append(Part("vllm_xargs", msgspec.json.encode(xargs)))
    return confined


def _read_xargs(text: str | None) -> Json:
    try:
        return parse_json(text.encode()) if text else {}
    except ApiError:
        raise bad_request("vllm_xargs must be a JSON object.", "vllm_xargs") from None
