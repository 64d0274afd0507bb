"""The CPU back end: packs the weights, records the decoder, and replays it for each batch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from engine.backends.cpu import attention, executor, sampling
from engine.backends.cpu.packing import Packer, aligned_zeros, padded, pair_halves
from engine.backends.cpu.program import Model, Recorder, Scope, Step, block_stride
from engine.backends.cpu.target import INSTRUCTION_SET
from engine.batch import Batch, Floats, Masks, Samples, SequenceTable, Tokens
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import load_decoder
from engine.model.rope import rope_table

_NO_MASKS = Masks(np.empty(0, np.int64), np.empty((0, 0), np.int32))


class CpuBackend:
    kernels = f"cpu (Numba, {INSTRUCTION_SET}, bf16 weights)"
    prefill_tokens = 256  # products are at full speed well before, and streams wait for the step
    steps_in_flight = 1

    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        self._spec = checkpoint.spec
        self._threads = threads
        self._helpers = ThreadPoolExecutor(threads, "kernels")
        packer = Packer(self._spec)
        self._decoder = load_decoder(checkpoint, packer)
        checkpoint.notes += [
            f"The {dtype} weights are rounded to bf16." for dtype in packer.narrowed
        ]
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
        self._recorder = Recorder(spec, rows + self.prefill_tokens)
        self._logits = self._decoder.logits(self._recorder)
        self._program = self._recorder.finish(self._logits)
        size = max(attention.scratch_bytes(self._model), sampling.scratch_bytes(self._model))
        self._scratch = aligned_zeros((self._threads, padded(size)), np.uint8)
        self._scratch_addresses = [scratch.ctypes.data for scratch in self._scratch]

    def submit(self, batch: Batch) -> Callable[[], Samples]:
        scopes = self._scope(batch.computed()), self._scope(batch.sampled())
        samples = Samples.empty(len(scopes[1].rows))
        step = Step(batch.table, scopes, batch.sampled_indices(), batch.masks or _NO_MASKS, samples)
        # Fresh counters: a helper that wakes after the step has ended finds no task in these.
        arguments = self._program, self._model, step, np.zeros(executor.COUNTERS, np.int64)
        for scratch in self._scratch_addresses[1:]:
            self._helpers.submit(executor.run, *arguments, scratch)
        executor.run(*arguments, self._scratch_addresses[0])
        return lambda: samples

    def logits(self, batch: Batch) -> Floats:
        """(samples, token_count)"""
        count = len(self.submit(batch)().tokens)
        return self._logits.array[:count, : self._spec.token_count].copy()

    def _scope(self, tokens: Tokens) -> Scope:
        rows, positions = tokens
        begins_run = np.ones(len(rows) + 1, np.bool_)
        begins_run[:-1] = positions % attention.run_tokens(self._model) == 0
        begins_run[1:-1] |= rows[1:] != rows[:-1]
        begins_run[0] = True
        return Scope(rows, positions, begins_run.nonzero()[0])
