"""A stand-in for llm-d's routing sidecar, which sits in front of a decoder.

It sends what llm-d-router's `pkg/sidecar/proxy` does, in `connector_nixlv2.go` and
`connector_p2p.go`. A server's `peer_port` stands for the sidecar's `--p2p-connector-port`.
"""

import uuid
from concurrent.futures import ThreadPoolExecutor


def _post(server, path, body, **headers):
    response = server.http.post(path, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response


def _one_token(body, params):
    kept = {name: body[name] for name in body.keys() - {"stream_options", "min_tokens"}}
    limits = {"max_tokens": 1, "max_completion_tokens": 1, "stream": False}
    return kept | limits | {"kv_transfer_params": params}


def _remote(server, name):
    return {"kv_request_id": name, "remote_host": "127.0.0.1", "remote_port": server.peer_port}


def _pull_from(source):
    return {"remote_kv_source": _remote(source, str(uuid.uuid4()))} if source else {}


def nixlv2(prefiller, decoder, path, body, source=None):
    """First the prefiller, and then the decoder with what that has answered."""
    header = {"x-request-id": str(uuid.uuid4())}
    unknown = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    params = {"do_remote_decode": True, "do_remote_prefill": False} | unknown | _pull_from(source)
    reply = _post(prefiller, path, _one_token(body, params), **header).json()
    return _post(
        decoder, path, body | {"kv_transfer_params": reply["kv_transfer_params"]}, **header
    )


def offloading(prefiller, decoder, path, body, source=None):
    """Both at once. Nobody reads the prefiller's answer."""
    name = str(uuid.uuid4())
    params = {"remote_decoder": {"kv_request_id": name}} | _pull_from(source)
    ours = {"remote_prefiller": _remote(prefiller, name)}
    with ThreadPoolExecutor(1) as thread:
        prefill = thread.submit(_post, prefiller, path, _one_token(body, params))
        response = _post(decoder, path, body | {"kv_transfer_params": ours})
        prefill.result()
    return response


def decode_only(decoder, path, body, source):
    return _post(decoder, path, body | {"kv_transfer_params": _pull_from(source)})
