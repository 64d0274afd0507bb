"""The sampler, in three kernels. The reference back end's is the specification.

Only `scan` reads the whole vocabulary for every sample. No state outlives a step but the tokens.
"""

import triton
import triton.language as tl

from engine.backends.cuda.language import INFINITY, LOWEST, await_inputs
from engine.backends.cuda.layout import (
    BIAS_COUNT,
    BIAS_TOKENS,
    BIAS_VALUES,
    CHOSEN,
    FREQUENCY,
    LOGPROB,
    MAX_BIASES,
    MIN_P,
    NO_SAMPLE,
    NOISE_KEY,
    PLAN_WIDTH,
    PRESENCE,
    PROMPT_LENGTH,
    REPETITION,
    RESULT_WIDTH,
    SAMPLE_IS_LAST,
    SAMPLE_MASK,
    SAMPLE_POSITION,
    SAMPLE_ROW,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TOP_WIDTH,
)
from engine.backends.cuda.selection import (
    SPAN,
    TILE,
    gumbel,
    list_spans,
    list_top,
    load_spans,
    top_k_floor,
)
from engine.model import noise

_GREEDY_BELOW = tl.constexpr(noise.GREEDY_BELOW)
# A token this far below the best cannot win, since the noise spans 26.1, and a million of them
# together weigh less than fp32 resolves.
_OUT_OF_REACH = tl.constexpr(32.0)
_HISTORY_LANES = tl.constexpr(1024)


@triton.jit
def adjust(
    plan: tl.tensor,
    records: tl.tensor,
    record_size: tl.tensor,
    history_at: tl.tensor,
    logits: tl.tensor,  # (samples, WIDTH)
    raw_logits: tl.tensor,  # (samples, WIDTH)
    tallies: tl.tensor,  # (samples, WIDTH) int32: zero before and after
    peaks: tl.tensor,  # (samples, PEAKS)
    results: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PEAKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Takes log-probabilities if they are wanted, then applies bias and penalties in place."""
    await_inputs(DEPENDENT)
    sample = tl.program_id(0)
    row, position = _sampled(plan)
    if row >= 0:
        record, scores = records + row.to(tl.int64) * record_size, logits + sample * WIDTH
        width = tl.load(record + TOP_WIDTH)
        if width >= 0:
            result, own_peaks = results + sample * RESULT_WIDTH, peaks + sample * PEAKS
            log_total = _survey(scores, raw_logits + sample * WIDTH, own_peaks, COUNT)
            tl.store(result + LOGPROB, log_total.to(tl.int32, bitcast=True))
            tl.debug_barrier()
            own_peaks = tl.load(own_peaks + tl.arange(0, PEAKS))
            list_top(scores, own_peaks, log_total, width, result, COUNT)
            tl.debug_barrier()
        if position + 1 >= tl.load(record + PROMPT_LENGTH):
            _add_biases(scores, record)
            _penalize(scores, tallies + sample * WIDTH, record, record + history_at, position + 1)


@triton.jit
def scan(
    plan: tl.tensor,
    masks: tl.tensor,  # (masks, words)
    logits: tl.tensor,
    peaks: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PEAKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Masks one tile of scores, and finds its spans' peaks: +inf if a score is not finite."""
    await_inputs(DEPENDENT)
    sample, first = tl.program_id(0), tl.program_id(1) * TILE
    entry, scores = plan + sample * PLAN_WIDTH, logits + sample * WIDTH
    row, mask = tl.load(entry + SAMPLE_ROW), tl.load(entry + SAMPLE_MASK)
    if row >= 0:
        SPANS: tl.constexpr = (COUNT + SPAN - 1) // SPAN
        tokens, values = load_spans(scores, None, first, SPANS)
        values = tl.where(tl.abs(values) < INFINITY, values, INFINITY)
        values = tl.where(tokens < COUNT, values, -INFINITY)
        if mask >= 0:
            words = masks + mask * ((COUNT + 31) // 32) + tokens // 32
            allowed = (tl.load(words, mask=tokens < COUNT, other=0) >> (tokens % 32) & 1) == 1
            values = tl.where(allowed | (values == INFINITY), values, -INFINITY)
        if (mask >= 0) | ((first + TILE) * SPAN > COUNT):
            tl.store(scores + tokens, values, mask=tokens < SPANS * SPAN)
        tl.store(peaks + sample * PEAKS + first + tl.arange(0, TILE), tl.max(values, 1))


@triton.jit
def draw(
    plan: tl.tensor,
    records: tl.tensor,
    record_size: tl.tensor,
    history_at: tl.tensor,
    logits: tl.tensor,
    raw_logits: tl.tensor,
    peaks: tl.tensor,
    spans: tl.tensor,  # (samples, PEAKS) int32
    results: tl.tensor,
    WIDTH: tl.constexpr,
    PEAKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes the token to the result, and to the record, where the next step finds it."""
    await_inputs(DEPENDENT)
    sample = tl.program_id(0)
    row, position = _sampled(plan)
    if row >= 0:
        record = records + row.to(tl.int64) * record_size
        following, own_peaks = record + history_at + position + 1, peaks + sample * PEAKS
        best = tl.max(tl.load(own_peaks + tl.arange(0, PEAKS)))
        drawn = position + 1 >= tl.load(record + PROMPT_LENGTH)
        if tl.abs(best) == INFINITY:
            token = tl.full((), NO_SAMPLE, tl.int32)
        elif drawn:
            scores, own_spans = logits + sample * WIDTH, spans + sample * PEAKS
            token = _choose(scores, own_peaks, own_spans, best, record, position, PEAKS)
        else:
            token = tl.load(following)

        result = results + sample * RESULT_WIDTH
        tl.store(result + CHOSEN, token)
        token = tl.maximum(token, 0)  # a step already in flight will embed it, whatever it is
        is_last = tl.load(plan + sample * PLAN_WIDTH + SAMPLE_IS_LAST) == 1
        tl.store(following, token, mask=drawn & is_last)
        if tl.load(record + TOP_WIDTH) >= 0:
            logprob = tl.load(raw_logits + sample * WIDTH + token) - _real(result + LOGPROB)
            tl.store(result + LOGPROB, logprob.to(tl.int32, bitcast=True))


@triton.jit
def _sampled(plan: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    entry = plan + tl.program_id(0) * PLAN_WIDTH
    return tl.load(entry + SAMPLE_ROW), tl.load(entry + SAMPLE_POSITION)


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _survey(logits: tl.tensor, copy: tl.tensor, peaks: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Copies the logits, writes their spans' peaks, and returns the softmax's log-denominator."""
    SPANS: tl.constexpr = (COUNT + SPAN - 1) // SPAN
    peak, mass = tl.full((TILE,), LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, SPANS, TILE):
        tokens, values = load_spans(logits, None, first, SPANS)
        tl.store(copy + tokens, values, mask=tokens < SPANS * SPAN)
        values = tl.where(tokens < COUNT, values, -INFINITY)
        span_peaks = tl.max(values, 1)
        tl.store(peaks + first + tl.arange(0, TILE), span_peaks)
        new_peak = tl.maximum(peak, span_peaks)
        mass = mass * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak[:, None]), 1)
        peak = new_peak
    best = tl.max(peak)
    return best + tl.log(tl.sum(mass * tl.exp(peak - best)))


@triton.jit
def _add_biases(scores: tl.tensor, record: tl.tensor) -> None:
    lanes, count = tl.arange(0, MAX_BIASES), tl.load(record + BIAS_COUNT)
    if count > 0:
        biased = scores + tl.load(record + BIAS_TOKENS + lanes)
        values = tl.load(biased, mask=lanes < count) + _real(record + BIAS_VALUES + lanes)
        tl.store(biased, values, mask=lanes < count)


@triton.jit
def _penalize(
    scores: tl.tensor, tallies: tl.tensor, record: tl.tensor, history: tl.tensor, length: tl.tensor
) -> None:
    """Tallies the history. Whichever lane then takes a token's tally back applies its penalty."""
    repetition, prompt = _real(record + REPETITION), tl.load(record + PROMPT_LENGTH)
    presence, frequency = _real(record + PRESENCE), _real(record + FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        for start in range(0, length, _HISTORY_LANES):
            at = start + tl.arange(0, _HISTORY_LANES)
            tally = tallies + tl.load(history + at, mask=at < length, other=0)
            # Bit 0: it is in the prompt. The other bits: how often it is in the output.
            tl.atomic_or(tally, 1, mask=at < prompt, sem="relaxed")
            tl.atomic_add(tally, 2, mask=(at >= prompt) & (at < length), sem="relaxed")
        tl.debug_barrier()
        for start in range(0, length, _HISTORY_LANES):
            at = start + tl.arange(0, _HISTORY_LANES)
            tokens = tl.load(history + at, mask=at < length, other=0)
            taken = tl.atomic_xchg(tallies + tokens, 0, mask=at < length, sem="relaxed")
            owned, repeats = (at < length) & (taken > 0), (taken >> 1).to(tl.float32)
            x = tl.load(scores + tokens, mask=owned, other=0.0)
            x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition) - frequency * repeats
            tl.store(scores + tokens, tl.where(repeats > 0, x - presence, x), mask=owned)


@triton.jit
def _choose(
    scores: tl.tensor,
    peaks: tl.tensor,
    spans: tl.tensor,
    best: tl.tensor,
    record: tl.tensor,
    position: tl.tensor,
    PEAKS: tl.constexpr,
) -> tl.tensor:
    """Gumbel-max among the tokens that the filters keep.

    Top-p needs no floor. If the winner has too much weight above it, so have all below it, and the
    contest is held again among those above: the same noise then gives the nucleus's own winner.
    """
    temperature, top_p = _real(record + TEMPERATURE), _real(record + TOP_P)
    greedy = temperature < _GREEDY_BELOW
    k = tl.where(greedy, 0, tl.load(record + TOP_K))
    floor = tl.where(greedy, best, best - _OUT_OF_REACH * temperature)
    # The k-th highest peak is a score that at least k tokens reach.
    floor = top_k_floor(peaks, None, PEAKS // SPAN, k, floor, best)
    count = list_spans(tl.load(peaks + tl.arange(0, PEAKS)), floor, spans)
    floor = top_k_floor(scores, spans, count, k, floor, best)

    token, total = _contest(scores, spans, count, floor, -INFINITY, best, record, position)
    undecided = (top_p < 1) & ~greedy
    while undecided:
        score = tl.load(scores + token)
        rival, above = _contest(scores, spans, count, floor, score, best, record, position)
        undecided = (above > 0) & (above >= top_p * total)
        token = tl.where(undecided, rival, token)
    return token


@triton.jit
def _contest(
    scores: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    beaten: tl.tensor,
    best: tl.tensor,
    record: tl.tensor,
    position: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Of the tokens that reach `floor` and exceed `beaten`: the winner, and their weight."""
    temperature, least = _real(record + TEMPERATURE), tl.log(_real(record + MIN_P))
    greedy = temperature < _GREEDY_BELOW
    coldness = 1 / tl.maximum(temperature, _GREEDY_BELOW)
    leads = tl.full((TILE, SPAN), -INFINITY, tl.float32)
    leaders = tl.zeros((TILE, SPAN), tl.int32)
    mass = tl.zeros((TILE, SPAN), tl.float32)
    for first in range(0, count, TILE):
        tokens, values = load_spans(scores, spans, first, count)
        entered, scaled = (values >= floor) & (values > beaten), (values - best) * coldness
        mass += tl.where(entered, tl.exp(scaled), 0.0)
        noisy = scaled + tl.where(greedy, 0.0, gumbel(record + NOISE_KEY, position, tokens))
        ahead = entered & (scaled >= least) & (noisy > leads)
        leads, leaders = tl.where(ahead, noisy, leads), tl.where(ahead, tokens, leaders)
    return tl.min(tl.where(leads == tl.max(leads), leaders, 2**31 - 1)), tl.sum(mass)
