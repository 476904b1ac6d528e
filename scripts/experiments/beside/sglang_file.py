"""Our backend beside SGLang's `file` backend, which `scripts/test-sglang --beside-file` runs.

The methods of SGLang's own cache controller drive both, in batches of 128 pages.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo

from scripts.experiments.timing import interleaved, timed
from tests.engines.sglang.pools import BATCH, backend_on, hashes_of, indices_of, mha_pool
from tests.models import save_tiny_model
from tests.support import eventually

LLAMA_3_8B = {"layers": 32, "heads": 8, "width": 128}
TOKENS = 2048
PAGE_SIZES = (1, 16, 64)
RUNS = 9
_OPERATION = SimpleNamespace(request_id="bench", is_terminated=lambda: False)


class Contender:
    """One backend, with the calls that SGLang's controller chooses for it. One thread owns it."""

    def __init__(self, kind: str, pool: Any, model: str, folder: str) -> None:
        settings = {"file_storage_path" if kind == "file" else "disk_cache": folder}
        self.backend = backend_on(pool, model, settings, ranks=1, kind=kind)
        self._pool = pool
        controller = SimpleNamespace(
            storage_backend=self.backend, storage_host_pool=pool, page_size=pool.page_size
        )
        if kind == "file":
            put, get = HiCacheController._generic_page_set, HiCacheController._generic_page_get
        else:
            put, get = HiCacheController._page_set_zero_copy, HiCacheController._page_get_zero_copy
        self._put, self._get = partial(put, controller), partial(get, controller, _OPERATION)

    def save(self, run: int) -> float:
        """Store a new prompt from the first half of the pool, and return the seconds.

        The last one is deleted first. Otherwise a virtual machine's first touch of more memory for
        its page cache would take most of the time.
        """
        self.backend.clear()
        eventually(lambda: not self.backend.requires_rank_local_backup)  # Our clear has ended.
        seconds, results = timed(self._in_batches, self._put, self._batches(run, half=0))
        assert all(results)
        return seconds

    def load(self, _: int) -> float:
        """Find the last prompt and load it into the second half, and return the seconds."""
        source, target = self._pool.kv_buffer.view(torch.int64)[:, : 2 * TOKENS].chunk(2, dim=1)
        target.zero_()
        batches = self._batches(RUNS - 1, half=1)
        finding_s, found = timed(self._in_batches, self._count_held, batches)
        loading_s, loaded = timed(self._in_batches, self._get, batches)
        assert sum(found) == sum(loaded) == TOKENS // self._pool.page_size
        assert torch.equal(source, target), "the bytes differ"
        return finding_s + loading_s

    def _count_held(self, hashes: list[str], _: Any, before: Any) -> int:
        return int(self.backend.batch_exists(hashes, before))

    def _batches(self, run: int, half: int) -> list[tuple[Any, ...]]:
        hashes = hashes_of(range(run, run + TOKENS), self._pool.page_size)
        slots = torch.arange(len(hashes)) + half * len(hashes)
        return [
            (
                hashes[at : at + BATCH],
                indices_of(self._pool, slots[at : at + BATCH]),
                HiCacheStorageExtraInfo(prefix_keys=hashes[:at]),
            )
            for at in range(0, len(hashes), BATCH)
        ]

    @staticmethod
    def _in_batches(call: Callable[..., Any], batches: list[tuple[Any, ...]]) -> list[Any]:
        return [call(*batch) for batch in batches]


def row_for(page: int, model: str) -> str:
    """Time both backends at one page size, and return the row of the manual's table."""
    pool = mha_pool(page=page, tokens=2 * TOKENS, **LLAMA_3_8B)
    pool.kv_buffer.view(torch.int64).random_()
    gigabytes = TOKENS * pool.size_per_token / 1e9
    cells = [str(page)]
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (
            Contender(kind, pool, model, f"{folder}/{kind}") for kind in ("dynamic", "file")
        )
        for action in (Contender.save, Contender.load):
            seconds = interleaved({each: partial(action, each) for each in (ours, theirs)}, RUNS)
            cells += [f"{gigabytes / seconds[each]:.2f}" for each in (ours, theirs)]
            cells.append(f"{seconds[theirs] / seconds[ours]:.2f}x")
        ours.backend.close()
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Print the table, in GB/s."""
    print("| Tokens in a page | Save | `file` | Ratio | Load | `file` | Ratio |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder))  # It only gives the entries their scope.
        for page in PAGE_SIZES:
            print(row_for(page, model), flush=True)


if __name__ == "__main__":
    main()
