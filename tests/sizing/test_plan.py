import json
import subprocess
import sys

import pytest
import transformers

from kvfabric.sizing.models.geometry import geometry_of
from tests.model_configs import MODELS, save
from tests.sizing.command import run
from tests.support import kvfabric

NUMBERS = ["--layers", 80, "--kv-heads", 8, "--head-dim", 128, "--dtype", "float16"]


def test_bytes_times_and_savings_from_numbers():
    load = ["--tokens=7000", "--prefill-rate=3500", "--requests-per-hour=10000", "--hit-rate=0.65"]
    plan = json.loads(run("plan", *NUMBERS, *load, "--json").stdout)
    assert (plan["bytes_per_token"], plan["bytes_total"]) == (327_680, 7000 * 327_680)
    assert (round(plan["gpu_hours_saved_per_day"], 1), plan["prefill_s"]) == (86.7, 2)
    times = {link["name"]: link["transfer_s"] for link in plan["links"]}
    assert times["100 Gbit/s RDMA"] == pytest.approx(0.1835, abs=1e-4)
    assert "86.7 GPU-hours a day" in run("plan", *NUMBERS, *load).stdout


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


def test_the_report_says_what_each_kind_of_layer_keeps(tmp_path):
    flags = "--model", save(tmp_path, MODELS["DeepSeek-V4-Flash"]), "--tokens=131072", "--batch=2"
    plan = json.loads(run("plan", *flags, "--json").stdout)
    window = {"kind": "windowed", "count": 43, "window": 128, "tokens_per_row": 1}
    assert plan["layers"][0] == {**window, "bytes": 43 * 128 * 1024}
    assert plan["bytes_total"] == 2 * sum(row["bytes"] for row in plan["layers"])
    printed = " ".join(run("plan", *flags).stdout.split())
    assert "compressed, 4 tokens a row 21 672 MiB" in printed
    assert "only in fp8" in printed
    assert "Once the windows are full, a token adds 6,229 bytes." in printed


def test_bytes_per_token_counts_windowed_layers_but_no_recurrent_state(tmp_path):
    for name, size in {"Mistral-7B": 32 * 4096, "Jamba-Mini": 4 * 4096}.items():
        done = run("plan", "--model", save(tmp_path, MODELS[name]), "--json")
        assert json.loads(done.stdout)["bytes_per_token"] == size


def test_sizes_from_numbers_import_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "kvfabric", "plan", *map(str, NUMBERS)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "kvfabric.sizing.models.geometry" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}


@pytest.mark.parametrize("name", ["Kimi-K2", "DeepSeek-V3"])
def test_no_code_of_the_model_is_run(tmp_path, name):
    save(tmp_path, MODELS[name] | {"auto_map": {"AutoConfig": "its_code.Config"}})
    (tmp_path / "its_code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert geometry_of(str(tmp_path)).bytes_per_token == 61 * 576 * 2
    assert not (tmp_path / "ran").exists()


def test_a_family_that_transformers_lacks_is_sized_only_if_its_config_is_complete(tmp_path):
    assert "minimax_m1" not in transformers.CONFIG_MAPPING
    content = dict(MODELS["MiniMax-M1"])
    assert geometry_of(save(tmp_path, content)).bytes_per_token == 10 * 2 * 8 * 128 * 2
    del content["num_attention_heads"]
    done = run("plan", "--model", save(tmp_path, content))
    assert (done.returncode, "gives no num_attention_heads" in done.stderr) == (2, True)


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    (repository / "snapshots").mkdir(parents=True)
    save(repository / "snapshots" / commit, MODELS["GPT-2"])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert "36,864 bytes a token" in kvfabric("plan", "--model=some/model", env=offline).stdout
    missing = kvfabric("plan", "--model=some/other", env=offline)
    assert (missing.returncode, "some/other" in missing.stderr) == (2, True)


def test_a_config_saved_on_windows_is_read(tmp_path):
    text = json.dumps(MODELS["GPT-2"], indent=2)
    (tmp_path / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert geometry_of(str(tmp_path / "config.json")).bytes_per_token == 36_864


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "config.json"),
        ('{"model_type": "llama",', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "a JSON object"),
        ('{"model_type": "new_model"}', 'model_type "new_model"'),
    ],
    ids=["missing", "cut short", "nested", "a list", "unknown"],
)
def test_a_bad_config_is_wrong_use(tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    done = run("plan", "--model", tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True)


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
    done = run("plan", *arguments)
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_mixed_precision_is_sized_by_its_layers_or_refused_by_the_algorithm(tmp_path):
    def geometry(attention, mlp):
        layers = {"model.layers.0.self_attn.q_proj": attention, "model.layers.0.mlp.up_proj": mlp}
        quantization = {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {name: {"quant_algo": each} for name, each in layers.items()},
        }
        settings = MODELS["Llama-3-70B"] | {"quantization_config": quantization}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return geometry_of(str(tmp_path))

    # It has 12.1 billion weights in attention, 56.4 in MLPs and 2.1 in embeddings.
    expected = 12.1e9 + 56.4e9 * 4.5 / 8 + 2.1e9 * 2
    assert geometry("FP8", "NVFP4").weights.bytes == pytest.approx(expected, rel=0.01)
    assert 'quant_algo "INT3"' in geometry("FP8", "INT3").why_no_weights
