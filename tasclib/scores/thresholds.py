"""Select a threshold from labelled images. An image is rejected if its score is below it."""

import numpy as np

from tasclib.scores import metrics

_MAX_CANDIDATE_COUNT = 2_000


def list_candidate_thresholds(score: np.ndarray) -> np.ndarray:
    """Return the minimum of `score` [N], which rejects nothing, and the midpoints between its values; 2,000 at most."""
    values = np.unique(score).astype(float)
    thresholds = np.concatenate([values[:1], (values[1:] + values[:-1]) / 2])
    stride = -(-len(thresholds) // _MAX_CANDIDATE_COUNT)
    return thresholds[::stride]


def find_best_threshold(
    truth: np.ndarray, class_count: int, closed: np.ndarray, score: np.ndarray, current: float | None = None
) -> tuple[float, float]:
    """Return the threshold with the best blind score, and that score. Ties go to the one nearest `current`."""
    thresholds = list_candidate_thresholds(score)
    if current is not None and np.isfinite(current):
        thresholds = np.array(sorted([current, *thresholds], key=lambda threshold: abs(threshold - current)))
    blind_scores = [
        metrics.compute_blind_score(truth, class_count, closed, score < threshold) for threshold in thresholds
    ]
    best = int(np.argmax(blind_scores))
    return float(thresholds[best]), blind_scores[best]


def find_precision_threshold(score: np.ndarray, is_correct: np.ndarray, precision: float) -> float | None:
    """Return the lowest threshold at which the fraction `precision` of the accepted images is correct, or None.

    `is_correct` [N] says whether, or how probably, each image's likeliest class is its true one.
    """
    thresholds = (
        threshold
        for threshold in list_candidate_thresholds(score)
        if is_correct[score >= threshold].mean() >= precision
    )
    return next(map(float, thresholds), None)
