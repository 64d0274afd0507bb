"""The figures of one run of a workload."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from statistics import fmean

import msgspec

from server.bench.client import Reply


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class Result(msgspec.Struct, frozen=True):
    workload: str
    seed: int
    tokens_per_s: float  # output tokens over wall time, prefill included
    wall_s: float
    first_token_s: Percentiles | None
    inter_token_s: Percentiles | None  # between events, which may hold several tokens
    mean_prompt_tokens: float
    mean_output_tokens: float
    mean_cached_tokens: float | None  # None where the server does not say


def percentiles(values: Sequence[float]) -> Percentiles | None:
    """By nearest rank, so each is a value that occurred."""
    if not values:
        return None
    ordered = sorted(values)
    return Percentiles(*(ordered[ceil(len(ordered) * p / 100) - 1] for p in (50, 90, 99)))


def summarize(workload: str, seed: int, replies: Sequence[Reply], wall_s: float) -> Result:
    usages = [reply.usage for reply in replies]
    gaps = [after - before for reply in replies for before, after in pairwise(reply.arrivals)]
    details = [usage.prompt_tokens_details for usage in usages]
    # Some servers report cached tokens only for the requests that had any.
    cached = [each.cached_tokens for each in details if each and each.cached_tokens is not None]
    return Result(
        workload=workload,
        seed=seed,
        tokens_per_s=sum(usage.completion_tokens for usage in usages) / wall_s,
        wall_s=wall_s,
        first_token_s=percentiles([reply.arrivals[0] for reply in replies]),
        inter_token_s=percentiles(gaps),
        mean_prompt_tokens=fmean(usage.prompt_tokens for usage in usages),
        mean_output_tokens=fmean(usage.completion_tokens for usage in usages),
        mean_cached_tokens=sum(cached) / len(usages) if cached else None,
    )
