"""The CPU back end: packs the weights, records the decoder, and replays it for each batch."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from engine.backends.cpu import attention, executor, sampling
from engine.backends.cpu.grouping import group_tokens
from engine.backends.cpu.packing import Packed, aligned_zeros, padded, pair_halves
from engine.backends.cpu.program import Model, Program, Recorder, Scope, Step, block_stride
from engine.backends.cpu.screening import can_screen
from engine.backends.cpu.target import INSTRUCTION_SET
from engine.backends.cpu.weights import load_weights
from engine.batch import Batch, DraftModel, Floats, Guesses, Masks, Samples, SequenceTable, Tokens
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import Decoder
from engine.model.rope import rope_table

_NO_MASKS = Masks(np.empty(0, np.int64), np.empty((0, 0), np.int32))


class CpuBackend:
    prefill_tokens = 288  # three bands of rows; products are at full speed well before
    steps_in_flight = 1
    repeatable = True

    def __init__(
        self, checkpoint: Checkpoint, threads: int, int8: bool = False, drafts: bool = False
    ) -> None:
        self._spec = checkpoint.spec
        self._threads = threads
        self._helpers = ThreadPoolExecutor(threads, "kernels")
        self._weights = load_weights(checkpoint, int8, drafts, self._helpers)
        self.kernels = f"cpu (Numba, {INSTRUCTION_SET}, {'int8' if int8 else 'bf16'} weights)"
        self.draft_model: DraftModel | None = self._guess if self._weights.draft else None
        self.block_bytes = 2 * block_stride(self._spec)

    def prepare(self, table: SequenceTable, blocks: int) -> None:
        spec, (rows, length) = self._spec, table.tokens.shape
        self._pool = aligned_zeros((blocks, block_stride(spec)), np.uint16)
        self._rope = pair_halves(rope_table(spec, length).T, spec.head_size).T.contiguous().numpy()
        self._model = Model(
            hidden_size=spec.hidden_size,
            norm_epsilon=spec.norm_epsilon,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            head_width=padded(spec.head_size),
            token_count=spec.token_count,
            pool=self._pool.ctypes.data,
            block_stride=block_stride(spec),
            rope=self._rope.ctypes.data,
        )
        self._recorder = Recorder(spec, rows + self.prefill_tokens, self._threads)
        weights = self._weights
        self._program = self._record(weights.served)
        self._screened = self._record(weights.screened)
        self._draft = self._record(weights.draft or weights.served)
        size = max(
            attention.scratch_bytes(self._model),
            sampling.scratch_bytes(self._model),
            8 * int(self._program["source_width"].max()),  # a row to quantize
        )
        self._scratch = aligned_zeros((self._threads, padded(size)), np.uint8)
        self._scratch_addresses = [scratch.ctypes.data for scratch in self._scratch]

    def submit(self, batch: Batch) -> Callable[[], Samples]:
        samples = self._run(self._screened if can_screen(batch) else self._program, batch).samples
        return lambda: samples

    def logits(self, batch: Batch) -> Floats:
        """(samples, token_count)"""
        count = len(self._run(self._program, batch).leads)
        return self._logits.array[:count, : self._spec.token_count].copy()

    def _guess(self, batch: Batch) -> Guesses:
        began_at = time.monotonic()
        step = self._run(self._draft, batch)
        return Guesses(
            step.samples.tokens.tolist(), step.leads.tolist(), time.monotonic() - began_at
        )

    def _record(self, decoder: Decoder[Packed]) -> Program:
        self._logits = decoder.logits(self._recorder)
        return self._recorder.finish(self._logits)

    def _run(self, program: Program, batch: Batch) -> Step:
        computed, indices = self._scope(batch, batch.computed()), batch.sampled_indices()
        is_same = len(indices) == len(computed.rows)
        step = Step(
            table=batch.table,
            scopes=(computed, computed if is_same else self._scope(batch, batch.sampled())),
            sampled_indices=indices,
            masks=batch.masks or _NO_MASKS,
            needed_panels=np.zeros(len(self._weights.served.head.panels), np.int8),
            samples=Samples.empty(len(indices)),
            leads=np.zeros(len(indices), np.float32),
        )
        # Fresh counters: a helper that wakes after the step has ended finds no task in these.
        arguments = program, self._model, step, np.zeros(executor.COUNTERS, np.int64)
        for scratch in self._scratch_addresses[1:]:
            self._helpers.submit(executor.run, *arguments, scratch)
        executor.run(*arguments, self._scratch_addresses[0])
        return step

    def _scope(self, batch: Batch, tokens: Tokens) -> Scope:
        count = len(tokens.rows)
        order, groups = np.empty(count, np.int64), np.zeros((2 * count, 3), np.int64)
        most = attention.group_limit(self._model, count, self._threads)
        used = group_tokens(batch.table.blocks, *tokens, most, order, groups)
        return Scope(*tokens, order, groups[:used])
