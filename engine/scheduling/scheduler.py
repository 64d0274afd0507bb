"""Continuous batching without phases.

A running sequence has known tokens and scheduled tokens, and each step lets the second catch up
with the first. Chunked prefill, cache hits, decoding and resuming are all that one case. The
counts live in arrays indexed by table row, so Python touches a sequence only on an event.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count

import numpy as np

from engine.batch import (
    BLOCK_SIZE,
    IN_FLIGHT,
    NO_SAMPLE,
    Batch,
    Ints,
    Samples,
    SequenceTable,
    blocks_for,
)
from engine.messages import FinishReason, Load, Logprobs, Request, StepReport
from engine.scheduling.blocks import BlockPool
from engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Step:
    """A batch between `schedule` and `commit`."""

    batch: Batch
    serials: Ints  # a row whose serial has changed since was aborted, preempted or finished
    started: dict[int, int]


class Scheduler:
    """First come, first served. When blocks run out the newest yields, so the oldest advances."""

    def __init__(self, table: SequenceTable, blocks: int, prefill_tokens: int) -> None:
        self._table = table
        self._pool = BlockPool(blocks)
        self._prefill_tokens = prefill_tokens
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()  # by request id
        self._running: dict[int, Sequence] = {}  # by row, oldest first
        self._row_of: dict[int, int] = {}  # by request id
        self._promised: set[bytes] = set()  # hashes that running sequences are about to publish
        self._stop_tokens: Ints = np.empty(0, np.int32)  # those of any request so far
        self._serials = count(1)
        self._preemptions = 0

        rows = len(table.tokens)
        self._free_rows = list(reversed(range(rows)))
        self._order = np.empty(0, np.int64)  # the keys of _running
        self._id = np.zeros(rows, np.int64)
        self._serial = np.zeros(rows, np.int64)  # of the admission; 0 in a free row
        self._known = np.zeros(rows, np.int64)  # tokens, counting samples in flight
        self._committed = np.zeros(rows, np.int64)  # tokens, not counting those
        self._scheduled = np.zeros(rows, np.int64)  # tokens whose keys are computed or in flight
        self._room = np.zeros(rows, np.int64)  # tokens that the row's blocks can hold
        self._limit = np.zeros(rows, np.int64)  # the length at which the sequence ends
        self._published = np.zeros(rows, np.int64)  # blocks

    @property
    def idle(self) -> bool:
        return not self._running and not self._waiting

    @property
    def load(self) -> Load:
        pool = self._pool
        used = pool.size - pool.available
        return Load(len(self._running), len(self._waiting), used, pool.cached, self._preemptions)

    def add(self, request: Request) -> None:
        self._waiting[request.id] = Sequence(request)
        self._stop_tokens = np.union1d(
            self._stop_tokens, np.fromiter(request.stop_tokens, np.int32)
        )

    def abort(self, request_id: int) -> None:
        if request_id in self._row_of:
            self._release(self._row_of[request_id])
        self._waiting.pop(request_id, None)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before a step in flight is committed."""
        self._grow()
        admitted, started = self._admit()
        rows = self._unfinished_rows()
        if not len(rows):
            return None

        # One token each; what more they want comes out of the budget, oldest first.
        starts, known = self._scheduled[rows], self._known[rows]
        wanted = known - starts - 1
        budget_left = np.maximum(self._prefill_tokens - (wanted.cumsum() - wanted), 0)
        ends = starts + 1 + np.minimum(wanted, budget_left)
        caught_up = ends == known
        self._scheduled[rows] = ends
        self._known[rows] = known + caught_up
        self._table.tokens[rows[caught_up], ends[caught_up]] = IN_FLIGHT
        batch = Batch(self._table, rows, starts, ends, caught_up.astype(np.int64), admitted)
        return Step(batch, self._serial[rows], started)

    def commit(self, step: Step, samples: Samples) -> StepReport:
        """Takes in a step's results. Steps are committed in the order they were scheduled."""
        batch = step.batch
        alive = self._serial[batch.rows] == step.serials
        full_blocks = batch.ends // BLOCK_SIZE
        for index in (alive & (full_blocks > self._published[batch.rows])).nonzero()[0].tolist():
            self._publish(int(batch.rows[index]), int(full_blocks[index]))

        report = StepReport(started=step.started)
        rows = batch.rows.repeat(batch.sample_counts)
        alive = alive.repeat(batch.sample_counts)
        failed = samples.tokens == NO_SAMPLE
        for row in rows[alive & failed].tolist():
            self._finish(row, "error", report)
        kept = (alive & ~failed).nonzero()[0]
        self._report_logprobs(rows[kept], samples, kept, report)
        self._append(rows[kept], samples.tokens[kept], report)
        report.load = self.load
        return report

    def _unfinished_rows(self) -> Ints:
        """Running rows, oldest first, less those whose last token is in flight."""
        return self._order[self._known[self._order] < self._limit[self._order]]

    def _grow(self) -> None:
        """Gives a block to each sequence that has filled its last one."""
        rows = self._unfinished_rows()
        for row in rows[self._known[rows] > self._room[rows]].tolist():
            while row in self._running and not self._pool.available:
                self._preempt(next(reversed(self._running)))
            if row in self._running and (blocks := self._pool.take(1)):
                self._attach(row, blocks)

    def _admit(self) -> tuple[list[int], dict[int, int]]:
        """Starts what fits. Returns the rows filled, and the cached tokens of new requests."""
        admitted: list[int] = []
        started: dict[int, int] = {}
        if not self._waiting:
            return admitted, started
        backlog = int((self._known - self._scheduled - 1)[self._order].sum())
        while self._waiting and self._free_rows and backlog < self._prefill_tokens:
            sequence = next(iter(self._waiting.values()))
            length = len(sequence.tokens)
            sequence.hash_blocks(length // BLOCK_SIZE)
            reusable = sequence.hashes[: (length - 1) // BLOCK_SIZE]  # the last token always runs
            hits = self._pool.find_prefix(reusable)
            if len(hits) < len(reusable) and reusable[len(hits)] in self._promised:
                break  # another sequence is computing this very prefix
            blocks = self._pool.take(blocks_for(length) - len(hits), shared=hits)
            if blocks is None:
                break
            cached_tokens = len(hits) * BLOCK_SIZE
            admitted.append(self._start(sequence, blocks, cached_tokens))
            backlog += length - cached_tokens - 1
            if not sequence.started:
                sequence.started = True
                started[sequence.request.id] = cached_tokens
        return admitted, started

    def _start(self, sequence: Sequence, blocks: list[int], cached_tokens: int) -> int:
        request, length = sequence.request, len(sequence.tokens)
        row = self._free_rows.pop()
        self._running[row] = self._waiting.pop(request.id)
        self._row_of[request.id] = row
        self._order = np.append(self._order, row)
        self._table.set_sampling(row, request)
        self._table.tokens[row, :length] = sequence.tokens
        sequence.tokens = self._table.tokens[row]
        self._id[row] = request.id
        self._serial[row] = next(self._serials)
        self._known[row] = self._committed[row] = length
        self._scheduled[row] = cached_tokens
        self._limit[row] = len(request.prompt) + request.max_tokens
        self._published[row] = cached_tokens // BLOCK_SIZE
        self._promised.update(sequence.hashes[cached_tokens // BLOCK_SIZE :])
        self._attach(row, blocks)
        return row

    def _attach(self, row: int, blocks: list[int]) -> None:
        held = self._running[row].blocks
        self._table.blocks[row, len(held) : len(held) + len(blocks)] = blocks
        held += blocks
        self._room[row] = len(held) * BLOCK_SIZE

    def _publish(self, row: int, full_blocks: int) -> None:
        sequence = self._running[row]
        sequence.hash_blocks(full_blocks)
        for index in range(self._published[row], full_blocks):
            self._pool.publish(sequence.blocks[index], sequence.hashes[index])
            self._promised.discard(sequence.hashes[index])
        self._published[row] = full_blocks

    def _report_logprobs(
        self, rows: Ints, samples: Samples, indices: Ints, report: StepReport
    ) -> None:
        widths = self._table.sampling["top_logprobs"][rows]
        for wanted in (widths >= 0).nonzero()[0].tolist():
            index, width = indices[wanted], widths[wanted]
            report.logprobs[int(self._id[rows[wanted]])] = Logprobs(
                float(samples.logprobs[index]),
                samples.top_tokens[index, :width].tolist(),
                samples.top_logprobs[index, :width].tolist(),
            )

    def _append(self, rows: Ints, tokens: Ints, report: StepReport) -> None:
        positions = self._committed[rows]
        self._table.tokens[rows, positions] = tokens
        self._committed[rows] = positions + 1
        report.ids, report.tokens = self._id[rows].tolist(), tokens.tolist()

        at_limit = positions + 1 == self._limit[rows]
        may_stop = (tokens[:, None] == self._stop_tokens).any(axis=1)
        for index in (at_limit | may_stop).nonzero()[0].tolist():
            row = int(rows[index])
            if report.tokens[index] in self._running[row].request.stop_tokens:
                self._finish(row, "stop", report)
            elif at_limit[index]:
                self._finish(row, "length", report)

    def _finish(self, row: int, reason: FinishReason, report: StepReport) -> None:
        report.finished[self._release(row).request.id] = reason

    def _preempt(self, row: int) -> None:
        """Sends a sequence to the front of the queue. A sample in flight is drawn again later."""
        sequence = self._release(row)
        sequence.tokens = sequence.tokens[: self._committed[row]].copy()
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)
        self._preemptions += 1

    def _release(self, row: int) -> Sequence:
        sequence = self._running.pop(row)
        del self._row_of[sequence.request.id]
        self._order = self._order[self._order != row]
        self._serial[row] = 0
        self._free_rows.append(row)
        self._promised.difference_update(sequence.hashes[self._published[row] :])
        self._pool.release(sequence.blocks)
        sequence.blocks = []
        return sequence
