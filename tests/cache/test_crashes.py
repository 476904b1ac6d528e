import random
import subprocess
import sys
import time

from kvfabric.cache.store.scan import scan
from tests.cache.entries import chain, disk, indexed, layers_of, read

LAYER_BYTES = 1 << 20
WRITER = f"""
import itertools, sys
from tests.cache import entries
store = entries.disk(sys.argv[1])
put = store.tier.put
store.tier.put = lambda *what: (print("begun", flush=True), put(*what))
for name in itertools.count(int(sys.argv[2])):
    entries.write(store, entries.chain(name), {LAYER_BYTES})
    print(name, flush=True)
"""


def test_sigkill_in_a_write_loses_no_finished_entry_and_serves_no_torn_one(tmp_path):
    rng, finished = random.Random(0), []
    for life in range(40):
        command = [sys.executable, "-c", WRITER, tmp_path, str(1000 * life)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
            lines = [writer.stdout.readline() for _ in range(5)]
            time.sleep(rng.uniform(0, 0.001))
            writer.kill()
            finished += [int(line) for line in lines + list(writer.stdout) if line[0].isdigit()]
        if len(list(tmp_path.rglob(".unfinished-*"))) >= 2:
            break
    assert list(tmp_path.rglob(".unfinished-*")), "no kill fell within a write"
    scan(store := disk(tmp_path), even_if_early=True)
    assert {chain(name).keys[0] for name in finished} <= indexed(store)
    assert all(
        read(store, key, LAYER_BYTES) == layers_of(key, LAYER_BYTES) for key in indexed(store)
    )
    assert not store.counters["damaged"]
