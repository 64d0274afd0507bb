"""The sampler's specification: mask, bias, penalties, temperature, top-k, top-p, min-p, noise."""

import math

import torch
from torch import Tensor

from engine.batch import NO_SAMPLE, Masks, Samples, SequenceTable, Tokens
from engine.model.noise import GREEDY_BELOW, NOISE_RANGE, noise_bits


def sample(
    logits: Tensor, table: SequenceTable, sampled: Tokens, masks: Masks | None = None
) -> Samples:
    """Draws from `logits`, (samples, token_count), the token after each of `sampled`."""
    samples = Samples.empty(len(logits))
    for index, (row, position) in enumerate(zip(*sampled, strict=True)):
        raw, settings = logits[index], table.sampling[row]
        allowed = _apply_mask(raw, masks, index)
        if not raw.isfinite().all() or not allowed.isfinite().any():
            samples.tokens[index] = NO_SAMPLE
            continue
        if position + 1 < settings["prompt_length"]:
            token = int(table.tokens[row, position + 1])
        else:
            scores = final_scores(allowed, table, row, position)
            if settings["temperature"] >= GREEDY_BELOW:
                scores = scores + _gumbel(int(settings["noise_key"]), int(position), raw)
            token = int(scores.argmax())
        samples.tokens[index] = token

        if (width := int(settings["top_logprobs"])) >= 0:
            logprobs = raw.log_softmax(dim=0)
            top = logprobs.sort(descending=True, stable=True)
            samples.logprobs[index] = float(logprobs[token])
            samples.top_tokens[index, :width] = top.indices[:width].tolist()
            samples.top_logprobs[index, :width] = top.values[:width].tolist()
    return samples


def final_scores(logits: Tensor, table: SequenceTable, row: int, position: int) -> Tensor:
    """The log-weights to draw from: -inf for each token that a filter removes."""
    settings = table.sampling[row]
    scores = _penalize(logits, table, row, position)
    if settings["temperature"] < GREEDY_BELOW:
        return scores
    scores = (scores - scores.max()) / float(settings["temperature"])

    # Each filter is a floor on the score, so tokens that tie stay or go together.
    ranked = scores.sort(descending=True).values
    ranked = ranked[ranked >= ranked[: int(settings["top_k"]) or None][-1]]
    if settings["top_p"] < 1:
        too_few = ranked.double().softmax(dim=0).cumsum(dim=0) < float(settings["top_p"])
        ranked = ranked[: int(too_few.sum()) + 1]
    floor = float(ranked[-1])
    if settings["min_p"] > 0:
        floor = max(floor, math.log(settings["min_p"]))
    return scores.masked_fill(scores < floor, -math.inf)


def _apply_mask(logits: Tensor, masks: Masks | None, index: int) -> Tensor:
    if masks is None or masks.of_sample[index] < 0:
        return logits
    words = torch.as_tensor(masks.bits[masks.of_sample[index]], device=logits.device)
    tokens = torch.arange(len(logits), device=logits.device)
    return logits.masked_fill((words[tokens // 32] >> tokens % 32) & 1 == 0, -math.inf)


def _penalize(logits: Tensor, table: SequenceTable, row: int, position: int) -> Tensor:
    settings = table.sampling[row]
    biases = slice(int(settings["bias_count"]))
    bias_tokens = torch.as_tensor(table.bias_tokens[row, biases], device=logits.device)
    scores = logits.index_add(0, bias_tokens, logits.new_tensor(table.bias_values[row, biases]))

    # The repetition penalty counts the prompt too; presence and frequency only the output.
    history = torch.as_tensor(table.tokens[row, : position + 1], device=logits.device)
    seen = history.bincount(minlength=len(scores)) > 0
    repetition = float(settings["repetition_penalty"])
    scores = scores.where(~seen, torch.where(scores > 0, scores / repetition, scores * repetition))
    counts = history[int(settings["prompt_length"]) :].bincount(minlength=len(scores))
    scores -= float(settings["frequency_penalty"]) * counts
    return scores - float(settings["presence_penalty"]) * (counts > 0)


def _gumbel(key: int, position: int, like: Tensor) -> Tensor:
    bits: Tensor = noise_bits(key, position, torch.arange(len(like), device=like.device))
    return -(-((bits.double() + 0.5) / NOISE_RANGE).log()).log()
