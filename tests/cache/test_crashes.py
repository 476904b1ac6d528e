import random
import subprocess
import sys
import time

from tests.cache.entries import chain, disk, layers_of, read

LAYER_BYTES = 1 << 20
WRITER = f"""
import itertools, sys
from tests.cache import entries
store = entries.disk(sys.argv[1])
put = store._tier.put
store._tier.put = lambda *what: (print("begun", flush=True), put(*what))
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
    (store := disk(tmp_path)).refresh()
    assert {chain(name).keys[0] for name in finished} <= set(store.entries)
    assert all(read(store, key) == layers_of(key, LAYER_BYTES) for key in list(store.entries))
    assert not store.counters["damaged"]
