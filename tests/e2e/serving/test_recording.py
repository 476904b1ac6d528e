import json

import pytest

from tests.models import random_prompt
from tests.support import eventually, kvfabric


def test_a_replay_of_the_recording_finds_the_reuse_of_the_live_run(cluster, recording, tmp_path):
    """The cluster is shared, so this test's lines are told by their answers' length."""
    system = random_prompt(200, 901)
    prompts = [system + random_prompt(41, 902 + user) for user in range(6)]
    cached = [cluster.complete(prompt, 7, ignore_eos=True)[2] for prompt in prompts]

    def our_lines():
        lines = recording.read_text().splitlines(keepends=True)
        return [line for line in lines if '"input_length":241,"output_length":7,' in line]

    eventually(lambda: "".join(our_lines()).count("\n") == len(prompts), 30)
    assert [json.loads(line)["cached_tokens"] for line in our_lines()] == cached
    ours = tmp_path / "ours.jsonl"
    ours.write_text("".join(our_lines()))
    done = kvfabric("bench", "trace", ours, "--json", "--policy=cost", "--prefill=1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    observed = report["trace"]["observed"]
    assert report["rows"][0]["cached_token_fraction"] == pytest.approx(5 * 192 / (6 * 241))
    assert observed["cached_token_fraction"] == pytest.approx(sum(cached) / (6 * 241))
    assert 0 < observed["ttft_mean_s"] <= observed["ttft_p99_s"] and observed["gap_mean_s"] > 0
    assert kvfabric("bench", "trace", recording, "--policy=cost").returncode == 0
