"""Latent KV, with default settings but for `verify`."""

import os

import pytest

from tests.engines.sglang.disaggregated.pairs import IDLE, ON, Server, check_pair, router_of
from tests.engines.sglang.servers import MLA, sglang
from tests.models import save_tiny_model

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif("QUICK" in os.environ, reason="it starts more servers, and is not quick"),
]
SETTINGS = ON | {"KVFABRIC_VERIFY": "1", "KVFABRIC_REQUIRE_LANE": "cma"}
TOKEN_BYTES = 3 * (32 + 16) * 4


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("mla"), "deepseek_v2", **MLA)
    with sglang(model, IDLE) as plain, Server("decode", model, env=SETTINGS) as decode:
        yield plain, decode


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pair_gives_a_plain_server_s_tokens(servers, ranks):
    plain, decode = servers
    with (
        Server("prefill", decode.model, f"--tp-size={ranks}", env=SETTINGS) as prefill,
        router_of(prefill, decode) as router,
    ):
        check_pair(router, plain.wait_until_healthy(), prefill, decode, "cma", TOKEN_BYTES)
