"""An embedding model keeps no KV."""

import pytest
import transformers

from tests.e2e.processes import Up
from tests.engines.vllm.servers import START_S, vllm
from tests.models import VOCABULARY, save_tiny_model

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def encoder(tmp_path):
    folder = save_tiny_model(tmp_path)  # Its tokenizer stays.
    sizes = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 2048}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCABULARY, **sizes, **layers)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def embedding(server):
    response = server.http.post("/v1/embeddings", json={"model": server.model, "input": "hello"})
    assert response.status_code == 200, response.text
    return response.json()["data"][0]["embedding"]


def test_it_serves_behind_our_router_as_a_plain_vllm_does(encoder):
    options = ["--engine", "vllm", "--dtype", "float32", "--kv-memory", "64MiB"]
    with (
        vllm(encoder, None, "--max-num-batched-tokens", 2048) as plain,
        Up(encoder, *options, "--", "--enforce-eager", timeout=START_S) as cluster,
    ):
        assert embedding(cluster) == pytest.approx(embedding(plain.wait_until_healthy()), abs=1e-5)
