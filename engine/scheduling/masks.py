"""Which tokens each sample of a batch may take: by a grammar, or before `min_tokens`."""

import numpy as np

from engine.batch import Ints, Masks
from engine.scheduling.rows import Rows
from engine.scheduling.sequence import Sequence


def token_masks(running: Rows, rows: Ints, ends: Ints, sample_counts: Ints) -> Masks | None:
    # A mask is for the position after its sample. Those inside a prompt draw nothing.
    firsts = ends - sample_counts + 1
    starts = np.maximum(firsts, running.committed[rows])
    counts = np.maximum(np.minimum(ends + 1, running.masked_until[rows]) - starts, 0)
    if not counts.any():
        return None

    words = -(-(len(running.enders) - 1) // 32)
    masks = Masks(np.full(sample_counts.sum(), -1), np.empty((counts.sum(), words), np.int32))
    first_samples, used = sample_counts.cumsum() - sample_counts + starts - firsts, 0
    for index in counts.nonzero()[0].tolist():
        sample, count = first_samples[index], counts[index]
        masks.of_sample[sample : sample + count] = range(used, used + count)
        _fill(running.sequences[rows[index]], starts[index], masks.bits[used : used + count])
        used += count
    return masks


def _fill(sequence: Sequence, position: int, masks: Ints) -> None:
    """One mask for each position from `position` on. All but the last hold a draft."""
    grammar = sequence.grammar
    if grammar is None:
        masks[:] = -1
        for token in sequence.request.stop_tokens:
            masks.view(np.uint32)[:, token // 32] &= ~np.uint32(1 << token % 32)
        return
    grammar.fill_mask(masks[0])
    if len(masks) > 1:
        grammar = grammar.fork()
    for draft, mask in zip(sequence.tokens[position:].flat, masks[1:], strict=False):
        grammar.advance(int(draft))
        grammar.fill_mask(mask)
