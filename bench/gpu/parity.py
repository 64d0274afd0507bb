"""The graphs' logits against transformers', and what dependent launch or a batch changes."""

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from bench.gpu.setting import Figures, Setting
from engine.backends.cuda.backend import CudaBackend
from engine.batch import Batch, SequenceTable
from engine.messages import Sampling
from engine.selfcheck import relative_error
from server.bench.client import BenchError


def measure(setting: Setting) -> Figures:
    # From each large tile down to single tokens, first in a short context and then in a long one.
    real = [1] * 8 + [1000, 2000, 200, 100, 40, 9] + [1] * 200
    ends = np.cumsum([1, 6, 1] if setting.rehearsal else real).tolist()
    table = setting.random_table(setting.size(4, 2), ends[-1], Sampling(top_logprobs=0))
    runs = []
    for dependent_launch in setting.launch_modes:
        backend = setting.load_backend(dependent_launch)
        backend.prepare(table, table.blocks.size)
        runs.append(_replayed_logits(backend, table, ends, rows=1))

    exact, theirs = (
        _transformers_logits(setting, table, ends, dtype)[:, : runs[0].shape[1]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    error, their_error = relative_error(runs[0], exact), relative_error(theirs, exact)
    yield "error against fp32", error
    yield "error of transformers in bf16", their_error
    same = all(run.equal(runs[0]) for run in runs[1:])
    yield "dependent launch matches bit for bit", same if runs[1:] else "not available"
    short = [end for end in ends if end < 16]
    together = _replayed_logits(backend, table, short, rows=len(table.tokens))
    yield "change from running in a batch", relative_error(together, runs[0][: len(short)])
    if not (error < 1.5 * their_error and same):
        raise BenchError("the logits are wrong")


def _replayed_logits(
    backend: CudaBackend, table: SequenceTable, ends: list[int], rows: int
) -> Tensor:
    """Row 0's, at the end of each step."""
    logits = []
    for start, end in zip([0, *ends], ends, strict=False):
        starts, stops, samples = (np.full(rows, n) for n in (start, end, 1))
        admitted = [] if start else list(range(rows))
        backend.submit(Batch(table, np.arange(rows), starts, stops, samples, admitted))()
        logits.append(backend.reported_logits(1))
    return torch.cat(logits)


def _transformers_logits(
    setting: Setting, table: SequenceTable, ends: list[int], dtype: torch.dtype
) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(setting.folder, dtype=dtype)
    tokens = torch.tensor(table.tokens[:1, :-1], dtype=torch.int64, device=setting.device)
    kept = torch.tensor(ends, device=setting.device) - 1
    with torch.inference_mode():
        logits: Tensor = torch.nn.Module.to(model, setting.device)(
            tokens, logits_to_keep=kept
        ).logits
    return logits[0].float().cpu()
