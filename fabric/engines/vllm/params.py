"""What a request's router says of its KV: ours, vLLM's own, llm-d's or Dynamo's.

A client may have written any of it. So an address is never looked up or trusted, and a request
loads only under its own scope, whatever it names.
"""

import hashlib
import ipaddress
from typing import Annotated, Any

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.base.net import join_address, split_address
from kvfabric.base.secret import control_secret, is_insecure
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Fetch
from kvfabric.worker.request import Named


class _Remote(msgspec.Struct):
    """llm-d names a worker's peer port with this."""

    remote_host: str
    remote_port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]


class _Action(msgspec.Struct):
    action_type: str
    payload: dict[str, Any] = {}


class _Hints(msgspec.Struct):
    actions: list[_Action]


def _field(request: Any, name: str) -> Any:
    params = request.kv_transfer_params
    return params.get(name) if isinstance(params, dict) else None


def our_params(request: Any) -> dict[str, Any]:
    """Return our part of the request's `kv_transfer_params`."""
    ours = _field(request, "kvfabric")
    return ours if isinstance(ours, dict) else {}


def as_name(value: object) -> str | None:
    """Return a parameter's text, or None if it has none."""
    return value if isinstance(value, str) and value else None


def job_id(request: Any) -> str | None:
    """Return the name of the request's job, if it came from our router."""
    return as_name(our_params(request).get("job"))


def own_prefill_id(request: Any) -> str | None:
    """Return the name that we gave the request, if this worker has posted it itself."""
    return as_name(our_params(request).get("hold"))


# ---- a prefill worker's request ----


def has_decoder(request: Any) -> bool:
    """Tell whether another worker will want the request's KV."""
    return bool(_field(request, "do_remote_decode") or _field(request, "remote_decoder"))


def reads_reply(request: Any) -> bool:
    """Tell whether the router takes the ticket to the decoder from the prefill worker's reply."""
    return bool(_field(request, "do_remote_decode"))


def offer_name(request: Any) -> str | None:
    """Return the name by which the decoder asks for the offer, if it has its request already."""
    return job_id(request) or _name_in(_field(request, "remote_decoder"))


def _name_in(remote: object) -> str | None:
    """llm-d's id is hashed, so that it has a bounded length and names no job of our router's."""
    text = as_name(remote.get("kv_request_id")) if isinstance(remote, dict) else None
    return text and hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


# ---- where a request's KV is ----


def has_prefiller(request: Any) -> bool:
    """Tell whether another worker computes the request's prompt."""
    return bool(_field(request, "do_remote_prefill") or _field(request, "remote_prefiller"))


def prefiller_of(request: Any, tokens: int) -> Fetch | Named:
    """Say where the prompt's first `tokens` are offered, or raise UsageError."""
    if remote := _field(request, "remote_prefiller"):
        name = _name_in(remote)
        if name is None:
            raise UsageError("its remote_prefiller has no kv_request_id")
        return Named(_address_in(remote, "remote_prefiller"), tokens, name)
    try:
        ticket = msgspec.convert(our_params(request).get("ticket"), Ticket)
    except msgspec.ValidationError:
        raise UsageError("its kv_transfer_params are not from KVFabricConnector") from None
    return _checked(Fetch(ticket, tokens))


def peer_of(request: Any) -> Fetch | Named | None:
    """Say which worker the router believes to hold a prefix of the prompt, or raise UsageError."""
    if fetch := our_params(request).get("fetch"):
        return _checked(_convert(fetch, Fetch, "fetch"))
    if remote := _field(request, "remote_kv_source"):
        return Named(_address_in(remote, "remote_kv_source"), request.num_prompt_tokens)
    # Dynamo uses vLLM's own field for hints, where there is one.
    hints = getattr(request, "kv_hints", None) or _field(request, "kv_hint")
    for action in _convert(hints, _Hints, "KV hint").actions if hints else ():
        if action.action_type == "kv.fetch":
            endpoint = _convert(action.payload.get("source_control_endpoint"), str, "kv.fetch")
            return Named(_peer_port(*split_address(endpoint[:100])), request.num_prompt_tokens)
    return None


def _convert(value: object, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False, from_attributes=True)
    except msgspec.ValidationError as error:
        raise UsageError(f"its {name} is malformed: {error}") from None


def _address_in(remote: object, name: str) -> str:
    given: _Remote = _convert(remote, _Remote, name)
    return _peer_port(given.remote_host.strip("[]"), given.remote_port)


def _peer_port(host: str, port: int) -> str:
    address = join_address(str(_ip_address(host)), port)
    if not control_secret():
        raise _unprovable(address)
    return address


def _checked(fetch: Fetch) -> Fetch:
    """A worker without a secret listens on loopback, unless it has been told to be insecure."""
    host = _ip_address(split_address(fetch.ticket.address[:100])[0])
    if not (control_secret() or is_insecure() or host.is_loopback):
        raise _unprovable(str(host))
    return fetch


def _unprovable(address: str) -> UsageError:
    return UsageError(
        f"without a cluster secret, {address} cannot prove that it is a worker. "
        "Give every worker the same KVFABRIC_SECRET."
    )


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if address is None or address.is_unspecified or address.is_multicast or "%" in host:
        raise UsageError(f"it names the host {host[:100]!r}, which is no worker's IP address")
    return address
