"""The model and the pool's bytes: runs one step. The engine decides what is in it."""

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.sizes import GIB, format_size
from kvfabric.engines.builtin.chunking import SMALLEST_CHUNK, find_chunk_tokens
from kvfabric.engines.builtin.loading import commit_to_load, context_length, load_model, refuse
from kvfabric.engines.builtin.paged_cache import paged_cache
from kvfabric.engines.builtin.progress import DeviceProgress, use_device
from kvfabric.handoff.groups import KVGroup
from kvfabric.kv.identity.weights import identity
from kvfabric.kv.layout import Layout, dense_layout
from kvfabric.transports import allocate
from kvfabric.worker.options import WorkerOptions

BLOCK_TOKENS = 16
_CHECK_TOKENS = 7
_MOST_CHUNK = 16_384


class ModelInput(NamedTuple):
    """Tokens to run from position `start`, and the block table that reaches past them."""

    tokens: Sequence[int]
    start: int
    table: Sequence[int]


class Runner:
    """Owns the model and the pool's memory. Only the model's thread calls `run`."""

    def __init__(self, options: WorkerOptions, device: torch.device) -> None:
        self.device = device
        use_device(device)
        self.progress = DeviceProgress(device)
        loaded_ns = time.time_ns()
        commit = commit_to_load(options.model)
        self._model = load_model(options.model, commit, options.dtype, device)
        self._arguments = inspect.signature(self._model.forward).parameters
        # transformers renamed it within version 5.
        self._cache_argument = "cache" if "cache" in self._arguments else "past_key_values"
        self.name, self.revision = identity(
            options.model,
            commit,
            named=options.weights_revision,
            loaded_ns=loaded_ns,
        )
        self.vocabulary: int = self._model.get_input_embeddings().weight.shape[0]
        stops = self._model.generation_config.eos_token_id
        self.stop_tokens = frozenset(stops if isinstance(stops, list) else [stops])
        context = context_length(options.model, self._model, options.max_model_len)
        try:
            sample = [index % self.vocabulary for index in range(5, 5 + _CHECK_TOKENS)]
            expected, shape = self._run_unpaged(options.model, sample)
            self.layout, self.memory = self._make_pool(shape, context, options.kv_memory)
            self._pool = self.memory.view(self._model.dtype).view(shape[0], -1, *shape[1:])
            self._check_against(options.model, sample, expected)
        except UsageError:
            raise
        except Exception as error:
            raise refuse(options.model, f"a trial run failed: {describe(error)}") from error
        self.context = min(context, self.layout.blocks * BLOCK_TOKENS)
        self.prefill_step_tokens = SMALLEST_CHUNK
        if device.type == "cuda":
            self.prefill_step_tokens = find_chunk_tokens(
                self._time_prefill, min(self.context, _MOST_CHUNK)
            )

    @torch.inference_mode()
    def _run_unpaged(self, name: str, tokens: list[int]) -> tuple[torch.Tensor, tuple[int, ...]]:
        """Return the model's own logits, and the layers, heads and row size of its KV."""
        if self._cache_argument not in self._arguments:
            raise refuse(name, "it keeps no KV cache")
        cache: Any = DynamicCache()
        ids = torch.tensor([tokens], device=self.device)
        logits = self._model(ids, use_cache=True, **{self._cache_argument: cache}).logits[0, -1]
        rows = {
            (layer.keys.shape[1], layer.keys.shape[3] + layer.values.shape[3])
            for layer in cache.layers
        }
        if len(rows) != 1:
            raise refuse(name, "its layers do not all cache KV of one shape")
        return logits.float(), (len(cache.layers), *rows.pop())

    def _make_pool(
        self, shape: tuple[int, ...], context: int, budget: int | None
    ) -> tuple[Layout, torch.Tensor]:
        layers, heads, row = shape
        block_bytes = layers * heads * row * self._model.dtype.itemsize * BLOCK_TOKENS
        if budget is None:
            on_gpu = self.device.type == "cuda"
            most = torch.cuda.mem_get_info(self.device)[0] // 3 if on_gpu else GIB
            budget = min(most, 8 * -(-context // BLOCK_TOKENS) * block_bytes)
        if budget < 2 * block_bytes:
            raise UsageError(
                f"--kv-memory is {format_size(budget)}, but this model needs at least "
                f"{format_size(2 * block_bytes)}"
            )
        layout = dense_layout(
            dtype=str(self._model.dtype).removeprefix("torch."),
            layers=layers,
            heads=heads,
            head_size=row,
            parts=1,
            blocks=budget // block_bytes,
            block_tokens=BLOCK_TOKENS,
            order=("layer", "block", "token", "part", "head"),
        )
        size = layout.blocks * block_bytes
        if self.device.type == "cpu":
            return layout, torch.from_numpy(allocate(size))
        return layout, torch.zeros(size, dtype=torch.uint8, device=self.device)

    def _check_against(self, name: str, tokens: list[int], expected: torch.Tensor) -> None:
        """Any state that the model keeps outside the pool shows up as other logits."""
        self.run([ModelInput(tokens[:3], 0, [1])])
        self.run([ModelInput(tokens[3:-1], 3, [1])])
        self.run([ModelInput([0] * 12, 0, [0])])
        logits = self.run(
            [ModelInput([0], 12, [0]), ModelInput(tokens[-1:], len(tokens) - 1, [1])]
        )[1]
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.2
        if not (logits - expected).norm() <= tolerance * expected.norm():
            raise refuse(name, "its results change when its KV is paged, chunked or batched")

    def _time_prefill(self, tokens: int) -> float | None:
        """Time a step in the empty pool. Return None if it took half of the GPU's free memory."""
        prompt = ModelInput([0] * tokens, 0, range(self.layout.blocks_for(tokens)))
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        most_reserved = torch.cuda.memory_reserved(self.device) + free // 2
        try:
            self.run([prompt])  # the first run of a shape loads kernels and allocates
            started = time.perf_counter()
            self.run([prompt])
            seconds = time.perf_counter() - started
            fits = torch.cuda.memory_reserved(self.device) < most_reserved
        except torch.OutOfMemoryError:
            fits = False
        torch.cuda.empty_cache()
        return seconds if fits else None

    @torch.inference_mode()
    def run(
        self,
        inputs: Sequence[ModelInput],
        on_layer: Callable[[int], None] | None = None,
    ) -> torch.Tensor:
        """Run inputs of equal length, which writes their KV. Return each one's last logits.

        `on_layer` is told how many layers' writes have been queued.
        """
        new = len(inputs[0].tokens)
        ends = torch.tensor([each.start + new for each in inputs])
        longest = int(ends.max())
        # Shorter sequences are padded on the left. The masked slots repeat their first token,
        # because a stale slot could hold a NaN, which a mask does not remove.
        positions = torch.arange(longest) - (longest - ends)[:, None]
        mask, positions = positions >= 0, positions.clamp(min=0)
        tables = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(each.table) for each in inputs], batch_first=True
        )
        slots = tables.gather(1, positions // BLOCK_TOKENS) * BLOCK_TOKENS
        slots += positions % BLOCK_TOKENS

        optional = {
            self._cache_argument: paged_cache(
                self._pool, slots.to(self.device), new, on_layer or (lambda layers: None)
            ),
            "position_ids": positions[:, -new:].to(self.device),
            "logits_to_keep": 1,
        }
        try:
            output = self._model(
                input_ids=torch.tensor([each.tokens for each in inputs], device=self.device),
                attention_mask=mask.long().to(self.device),
                use_cache=True,
                **{name: value for name, value in optional.items() if name in self._arguments},
            )
            logits: torch.Tensor = output.logits[:, -1].float()
        finally:
            self.progress.end_step()  # a step that failed has queued writes too
        return logits

    def kv_group(self) -> KVGroup:
        """Describe the pool to a `KVAgent`."""
        layout = self.layout
        layers = self.memory.view(layout.layers, layout.blocks, BLOCK_TOKENS, layout.heads, -1)
        return KVGroup(layers, block_axis=0, token_axis=1, head_axis=2, dtype=layout.dtype)
