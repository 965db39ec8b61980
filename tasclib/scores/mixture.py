"""The two-Gaussian mixture with fixed weights, and its threshold (Eq. 20-24)."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

_MIN_VARIANCE = 1e-6  # of scores scaled to [0, 1]


class Mixture(NamedTuple):
    """A fitted mixture, in the scores' units. An image is unknown if its score is below `threshold`."""

    known_weight: float
    known_mean: float
    known_std: float
    unknown_mean: float
    unknown_std: float
    threshold: float


def compute_log_density(x: np.ndarray | float, mean: np.ndarray | float, std: np.ndarray | float) -> np.ndarray:
    """Compute the log-density of a normal distribution at `x`."""
    return np.asarray(-0.5 * ((x - mean) / std) ** 2 - np.log(std * math.sqrt(2 * math.pi)))


def fit_mixture(scores: np.ndarray, known_weight: float | None) -> Mixture:
    """Fit two Gaussians to `scores` [N] by EM, with the weights fixed at (`known_weight`, 1 - `known_weight`).

    If `known_weight` is None, the weights are fitted too. If it is 0, every image is rejected. If it is 1, or the
    scores are constant, none is.
    """
    scores = np.asarray(scores, dtype=np.float64)
    low, span = scores.min(), np.ptp(scores)
    weight = 0.5 if known_weight is None else known_weight
    if weight in (0, 1) or span < 1e-9:
        component = float(scores.mean()), max(float(scores.std()), 1e-9)
        return Mixture(weight, *component, *component, math.inf if weight == 0 else -math.inf)
    x = (scores - low) / span
    means, stds = np.array([[0.75], [0.25]]), np.full((2, 1), x.std())
    for _ in range(500):
        joint = np.log([[weight], [1 - weight]]) + compute_log_density(x, means, stds)
        responsibilities = np.exp(joint - np.logaddexp(*joint)) + 1e-300
        mass, previous_means = responsibilities.sum(1, keepdims=True), means
        means = (responsibilities * x).sum(1, keepdims=True) / mass
        stds = np.sqrt((responsibilities * (x - means) ** 2).sum(1, keepdims=True) / mass + _MIN_VARIANCE)
        if known_weight is None:
            weight = float(np.clip(mass[0, 0] / len(x), 1e-6, 1 - 1e-6))
        if np.abs(means - previous_means).max() < 1e-6:
            break
    known, unknown = ((float(low + span * mean), float(span * std)) for mean, std in zip(means[:, 0], stds[:, 0]))
    return Mixture(weight, *known, *unknown, find_crossing(known, unknown))


def find_crossing(first: tuple[float, float], second: tuple[float, float]) -> float:
    """Find where two (mean, std) densities cross between their means. Return the midpoint if they don't."""

    def compute_log_ratio(x: float) -> float:
        return float(compute_log_density(x, *first) - compute_log_density(x, *second))

    if compute_log_ratio(first[0]) > 0 >= compute_log_ratio(second[0]):
        return float(brentq(compute_log_ratio, first[0], second[0], xtol=1e-15))
    return (first[0] + second[0]) / 2
