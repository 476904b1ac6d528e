"""Real SGLang servers, started with the command of the manual."""

import json
import re
import shlex
from pathlib import Path

from sglang import __file__ as sglang_file

from tests.engines.vllm.servers import Http, metric
from tests.models import LLAMA
from tests.support import eventually

MANUAL = Path(__file__).parents[3] / "docs" / "sglang.md"
ON_CPU = shlex.split(
    "--device cpu --attention-backend torch_native --dtype float32 --disable-overlap-schedule "
    "--max-total-tokens 4096 --context-length 1024 --enable-metrics --skip-server-warmup "
    "--admin-api-key none"  # Weight updates need one, and the tests' client sends this.
)
# Otherwise SGLang may begin to compute while a prefix is on its way, and the counts would vary.
PATIENT = ["--hicache-storage-prefetch-policy", "wait_complete"]
# Each process of a server would otherwise import all of SGLang's hundreds of models.
MODELS = {path.stem for path in Path(sglang_file).with_name("srt").glob("models/*.py")}
QUICK = {
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(MODELS - {"llama", "deepseek_v2"}),
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}
MLA = LLAMA | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1.0},  # for SGLang's CPU
}


def sglang(model, *more, env=None, port=None, **settings):
    """With no settings it is a plain server. They replace the manual's tier."""
    command = re.search(r"```sh\n(python .*?)```", MANUAL.read_text(), re.DOTALL)[1]
    program, *words, config = shlex.split(command.replace("\\\n", "").replace("MODEL", model))
    if settings:
        words += [json.dumps(json.loads(config) | {"disk_cache": None} | settings), *PATIENT]
    else:
        words = words[: words.index("--enable-hierarchical-cache")]
    return Http(program, model, *words, *ON_CPU, *more, env=QUICK | (env or {}), port=port)


class Shared:
    """Servers that many tests use. One that a test has stopped starts again when it is needed."""

    def __init__(self, model, *settings):
        self._model, self._settings, self._running = model, settings, {}

    def start(self, number):
        if number not in self._running:
            self._running[number] = sglang(self._model, **self._settings[number])
        return self._running[number]

    def healthy(self):
        started = [self.start(number) for number in range(len(self._settings))]
        return [server.wait_until_healthy() for server in started]

    def stop(self, number):
        if number in self._running:
            self._running.pop(number).__exit__()

    def close(self):
        for number in list(self._running):
            self.stop(number)


def generate(server, prompt, **more):
    """Return the greedy tokens, and how many of the prompt's SGLang says came from storage."""
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, **more}
    response = server.http.post("/generate", json=body)
    assert response.status_code == 200, response.text
    details = response.json()["meta_info"].get("cached_tokens_details") or {}
    return response.json()["output_ids"], details.get("storage") or 0


def store(server, prompt, **more):
    """Have the server compute a prompt, and wait until SGLang counts it as backed up."""

    def backed_up():
        return metric(server.url, "sglang:backuped_tokens_total", tp_rank="0")

    before = backed_up()
    tokens, loaded = generate(server, prompt, **more)
    assert loaded == 0
    eventually(lambda: backed_up() >= before + len(prompt) // 16 * 16)
    return tokens


def flush(server):
    """Empty SGLang's own pools. It refuses while it is busy."""
    eventually(lambda: server.http.post("/flush_cache").status_code == 200)


def update(server, model, version=None):
    """Replace the weights. SGLang may be busy after its last answer, and then skips the flush."""
    request = {"model_path": model, "weight_version": version}
    answer = server.http.post("/update_weights_from_disk", json=request).json()
    if not answer["success"]:
        assert "Weights were updated, but the cache was not flushed" in answer["message"], answer
        flush(server)
