"""Real SGLang servers, started with the command of the manual."""

import json
import re
import shlex
from pathlib import Path

from tests.engines.vllm.servers import Http, metric
from tests.support import eventually

MANUAL = Path(__file__).parents[3] / "docs" / "sglang.md"
ON_CPU = shlex.split(
    "--device cpu --attention-backend torch_native --dtype float32 --disable-overlap-schedule "
    "--max-total-tokens 4096 --context-length 1024 --enable-metrics --skip-server-warmup"
)
# Otherwise SGLang may begin to compute while a prefix is on its way, and the counts would vary.
PATIENT = ["--hicache-storage-prefetch-policy", "wait_complete"]


def sglang(model, *more, **settings):
    """With no settings it is a plain server. They replace the manual's tier."""
    command = re.search(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    program, *words, config = shlex.split(command.replace("\\\n", "").replace("MODEL", model))
    if settings:
        words += [json.dumps(json.loads(config) | {"disk_cache": None} | settings), *PATIENT]
    else:
        words = words[: words.index("--enable-hierarchical-cache")]
    return Http(program, model, *words, *ON_CPU, *more)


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
