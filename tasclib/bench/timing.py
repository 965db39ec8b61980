"""Timing two implementations. Their runs alternate, so that a change in the machine's load affects both."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

Row = dict[str, Any]


class Timing(NamedTuple):
    """A function's duration and return value. Timed functions return host tensors, so a GPU has finished."""

    seconds: float
    result: Any


def time_function(function: Callable[[], Any]) -> Timing:
    """Time one call."""
    start_time = time.perf_counter()
    result = function()
    return Timing(time.perf_counter() - start_time, result)


def get_median_timing(timings: list[Timing]) -> Timing:
    """Return the median duration with the last result."""
    return Timing(median(timing.seconds for timing in timings), timings[-1].result)


def time_interleaved(
    optimized: Callable[[], Any], baseline: Callable[[], Any], repeat_count: int = 3
) -> tuple[Timing, Timing]:
    """Return each function's median timing over `repeat_count` alternating calls."""
    pairs = [(time_function(optimized), time_function(baseline)) for _ in range(repeat_count)]
    return get_median_timing([first for first, _ in pairs]), get_median_timing([second for _, second in pairs])


def compute_mean_cosine(first: Tensor, second: Tensor) -> float:
    """Compute the mean cosine between corresponding vectors of two tensors [..., D]."""
    return float(F.cosine_similarity(first.float().cpu(), second.float().cpu(), dim=-1).mean())


def make_row(description: str, optimized: Timing, baseline: Timing, agreement: float, agreement_metric: str) -> Row:
    """Build a row of benchmarks.csv. `description` names the input, and `agreement` compares the two outputs."""
    return {
        "ratio": round(baseline.seconds / optimized.seconds, 2),
        "seconds": round(optimized.seconds, 4),
        "baseline_seconds": round(baseline.seconds, 4),
        "agreement": round(agreement, 5),
        "agreement_is": agreement_metric,
        "input": description,
    }
