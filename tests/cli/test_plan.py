import json

import pytest
import transformers

from kvfabric.kv.geometry import geometry_of
from tests.support import kvfabric

NUMBERS = ["--layers", 80, "--kv-heads", 8, "--head-dim", 128, "--dtype", "float16"]


def test_bytes_times_and_savings_from_numbers():
    load = ["--tokens=7000", "--prefill-rate=3500", "--requests-per-hour=10000", "--hit-rate=0.65"]
    plan = json.loads(kvfabric("plan", *NUMBERS, *load, "--json").stdout)
    assert (plan["bytes_per_token"], plan["bytes_total"]) == (327_680, 7000 * 327_680)
    assert (round(plan["gpu_hours_saved_per_day"], 1), plan["prefill_s"]) == (86.7, 2)
    times = {link["name"]: link["transfer_s"] for link in plan["links"]}
    assert times["100 Gbit/s RDMA"] == pytest.approx(0.1835, abs=1e-4)
    assert "86.7 GPU-hours a day" in kvfabric("plan", *NUMBERS, *load).stdout


@pytest.mark.parametrize(
    ("kind", "settings", "total"),
    [
        ("llama", {"num_key_value_heads": 8}, 32 * 2 * 8 * 128 * 2 * 10_000),
        ("deepseek_v3", {}, 61 * (512 + 64) * 2 * 10_000),
        ("mistral", {"sliding_window": 4096}, 32 * 2 * 8 * 128 * 2 * 4096),
        ("gemma2", {}, 13 * 2 * 4 * 256 * 2 * (10_000 + 4096)),
        ("gpt2", {"dtype": "float32"}, 12 * 2 * 768 * 4 * 10_000),
    ],
)
def test_the_kv_of_each_family(tmp_path, kind, settings, total):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    assert geometry_of(str(tmp_path)).bytes_for(10_000) == total


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layers=80"], "all of --layers"),
        ([*NUMBERS, "--hit-rate=65"], "--hit-rate"),
        ([*NUMBERS, "--hit-rate=0.5"], "--requests-per-hour"),
        ([*NUMBERS, "--prefill-rate=nan"], "--prefill-rate"),
    ],
)
def test_wrong_use_is_named(arguments, cause):
    done = kvfabric("plan", *arguments)
    assert (done.returncode, cause in done.stderr) == (2, True)
