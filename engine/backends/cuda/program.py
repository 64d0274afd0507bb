"""The decoder and the sampler, recorded as a list of launches.

The recorder sees a shape and buffers but no batch, so no step can leave a trace in a graph.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from engine.backends.cuda import attention, products, rowwise, sampling, tiles
from engine.backends.cuda.packing import Packed, head_width
from engine.backends.cuda.selection import SPAN, TILE
from engine.backends.cuda.staging import Shape
from engine.backends.cuda.workspace import Workspace
from engine.config import ModelSpec


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # compile-time constants, and Triton's own

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)


@dataclass(frozen=True)
class LibraryProduct:
    source: Tensor
    matrix: Tensor
    out: Tensor

    def __call__(self) -> None:
        torch.mm(self.source, self.matrix.T, out=self.out)


Program = list[Launch | LibraryProduct]


class Rows(NamedTuple):
    """An activation. The kernel that next normalizes it adds the addend on its way."""

    values: Tensor
    addend: Tensor | None = None


@dataclass
class Recorder:
    """The decoder's `Ops`."""

    spec: ModelSpec
    space: Workspace
    shape: Shape
    dependent_launch: bool
    program: Program = field(default_factory=list)

    def embed(self, embedding: Packed) -> Rows:
        space = self.space
        arguments = *self._state(0), embedding.matrix, space.hidden
        self._launch(rowwise.embed, (self.shape.tokens,), *arguments, **self._row_sizes())
        return Rows(space.hidden)

    def project_qkv(self, hidden: Rows, qkv: Packed, layer: int) -> Rows:
        spec, space = self.spec, self.space
        self._normed_product(
            products.project_qkv,
            hidden,
            qkv,
            *(qkv.bias, space.plan, space.rope, space.queries, space.pool[layer]),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HEAD=head_width(spec),
            QUERY_WIDTH=space.queries.shape[1],
        )
        return Rows(space.queries)

    def attend(self, queries: Rows, layer: int) -> Rows:
        spec, space, (tokens, splits) = self.spec, self.space, self.shape
        runs = min(tokens, len(space.records) + tokens // tiles.run_length(spec))
        sizes = {"HEAD": head_width(spec), "WIDTH": space.attended.shape[1], "SPLITS": splits}
        parts = space.parts, space.part_weights
        self._launch(
            attention.attend,
            (spec.kv_heads, runs, splits),
            *(space.plan, space.records, space.records.shape[1]),
            *(queries.values, space.pool[layer], space.attended, *parts),
            SCALE=math.log2(math.e) / math.sqrt(spec.head_size),
            GROUP=spec.heads // spec.kv_heads,
            KV_HEADS=spec.kv_heads,
            TILE=tiles.attention_tile(spec),
            num_stages=tiles.attention_stages(spec),
            **sizes,
        )
        if splits > 1:
            grid = tokens, spec.heads
            self._launch(attention.merge_splits, grid, *parts, space.attended, num_warps=1, **sizes)
        return Rows(space.attended)

    def project_gated(self, hidden: Rows, gate_up: Packed) -> Rows:
        gated = self.space.gated
        self._normed_product(products.project_gated, hidden, gate_up, gated, WIDTH=gated.shape[1])
        return Rows(gated)

    def add_projection(self, hidden: Rows, source: Rows, weight: Packed) -> Rows:
        tokens, out = self.shape.tokens, hidden.values
        if tokens <= tiles.FUSED_TOKENS:
            kernel = products.add_projection
            self._product(kernel, tokens, source.values, weight, out, WIDTH=out.shape[1])
            return Rows(out)
        addend = self.space.addend[:tokens]
        self.program.append(LibraryProduct(source.values[:tokens], weight.matrix, addend))
        return Rows(out, addend)

    def keep_sampled(self, activation: Rows) -> Rows:
        """Left to the final norm: a graph has to allow for every token being sampled."""
        return activation

    def project_logits(self, hidden: Rows, head: Packed) -> Rows:
        self._normalize(hidden, head, self.space.plan)
        return self.project_slice(head, 0)

    def project_slice(self, head: Packed, first: int) -> Rows:
        """The logits of up to SLICE samples, from sample `first` on."""
        space = self.space
        self._product(
            products.project_logits,
            min(self.shape.tokens, tiles.SLICE),
            space.normalized[first:],
            head._replace(matrix=head.matrix[: space.logits.shape[1]]),
            *(space.plan[first:], space.logits),
            WIDTH=space.logits.shape[1],
        )
        return Rows(space.logits)

    def sample(self, first: int) -> None:
        """Draws from the slice of logits that begins at sample `first`."""
        space, count = self.space, self.spec.token_count
        samples, results = min(self.shape.tokens, tiles.SLICE), space.results[first:]
        state = *self._state(first), space.logits, space.raw_logits
        sizes = {"WIDTH": space.logits.shape[1], "PEAKS": space.peaks.shape[1], "num_warps": 8}
        arguments = *state, space.tallies, space.peaks, results
        self._launch(sampling.adjust, (samples,), *arguments, COUNT=count, **sizes)
        grid = samples, triton.cdiv(count, int(TILE * SPAN))
        scanned = space.plan[first:], space.masks, space.logits, space.peaks
        self._launch(sampling.scan, grid, *scanned, COUNT=count, **sizes)
        self._launch(sampling.draw, (samples,), *state, space.peaks, space.spans, results, **sizes)

    def _normed_product(
        self, kernel: Any, hidden: Rows, weight: Packed, *arguments: Any, **sizes: int
    ) -> None:
        tokens, source, norm = self.shape.tokens, hidden.values, weight.norm
        if tokens > tiles.FUSED_TOKENS:
            source, norm = self._normalize(hidden, weight, None), None
        self._product(kernel, tokens, source, weight, norm, *arguments, **sizes, **self._norm())

    def _product(
        self, kernel: Any, rows: int, source: Tensor, weight: Packed, *arguments: Any, **sizes: Any
    ) -> None:
        tile, (outputs, inputs) = tiles.product_tile(weight, rows), weight.matrix.shape
        self._launch(
            kernel,
            (rows // tile.rows, outputs // tile.columns),
            *(source, weight.matrix, *arguments),
            INPUTS=inputs,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # Shared memory limits large tiles already, so ptxas should not spill to fit more.
            maxnreg=255 if tile.rows >= 64 else None,
            **sizes,
        )

    def _normalize(self, hidden: Rows, weight: Packed, plan: Tensor | None) -> Tensor:
        arguments = plan, hidden.values, hidden.addend, weight.norm, self.space.normalized
        sizes = self._row_sizes() | self._norm()
        self._launch(rowwise.normalize, (self.shape.tokens,), *arguments, **sizes)
        return self.space.normalized

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options |= {"DEPENDENT": self.dependent_launch, "launch_pdl": self.dependent_launch}
        options["enable_fp_fusion"] = True  # Triton's default depends on its version
        self.program.append(Launch(kernel, grid, arguments, options))

    def _state(self, first: int) -> tuple[Tensor, Tensor, int, int]:
        space = self.space
        return space.plan[first:], space.records, space.records.shape[1], space.history_at

    def _row_sizes(self) -> dict[str, Any]:
        width = self.space.hidden.shape[1]
        return {"WIDTH": width, "LANES": triton.next_power_of_2(width)}

    def _norm(self) -> dict[str, Any]:
        return {"SIZE": self.spec.hidden_size, "EPSILON": self.spec.norm_epsilon}
