"""The paper's metrics, in percent (Eq. 25-26). Only evaluation sees the target's labels.

`truth` [N] holds a shared class's index among the source classes, and numbers from `class_count` up for
target-private classes. `closed` [N] is each image's likeliest source class, and `rejected` [N] is a mask.
"""

from statistics import harmonic_mean

import numpy as np

CALIBRATION_BIN_COUNT = 10  # of equal width


def compute_harmonic_mean(*values: float) -> float:
    """Compute the harmonic mean, which is 0 if any value is."""
    return float(harmonic_mean(values))


def compute_class_mean(values: np.ndarray, truth: np.ndarray) -> float:
    """Average `values` [N] within each class and then over the classes, in percent."""
    counts = np.bincount(truth)
    return 100 * float(np.mean(np.bincount(truth, values)[counts > 0] / counts[counts > 0]))


def compute_blind_score(truth: np.ndarray, class_count: int, closed: np.ndarray, rejected: np.ndarray) -> float:
    """Compute the H-score if some images are unknown, else the accuracy. A rejected known image counts as an error."""
    is_known, is_correct = truth < class_count, (closed == truth) & ~rejected
    if is_known.all():
        return 100 * float(is_correct.mean())
    if not is_known.any():
        return 100 * float(rejected.mean())
    return compute_harmonic_mean(
        compute_class_mean(is_correct[is_known], truth[is_known]), 100 * float(rejected[~is_known].mean())
    )


def compute_oscr(known_scores: np.ndarray, is_correct: np.ndarray, unknown_scores: np.ndarray) -> float:
    """Compute the area under the open-set classification rate curve (Dhamija et al., 2018), in percent.

    It is the probability that a known image is correctly classified (`is_correct` [N]) and scores above an unknown
    one. A tie counts half.
    """
    ordered = np.sort(unknown_scores)
    ranks = (ordered.searchsorted(known_scores, "left") + ordered.searchsorted(known_scores, "right")) / 2
    return 100 * float(np.mean(is_correct * ranks)) / len(ordered)


def compute_metrics(
    truth: np.ndarray, class_count: int, closed: np.ndarray, rejected: np.ndarray, score: np.ndarray
) -> dict[str, float]:
    """Compute every metric of a record. `score` ignores rejection where nothing is unknown, as the paper does."""
    from sklearn.metrics import roc_auc_score  # slow to import, and prediction does not need it

    is_known, is_correct = truth < class_count, closed == truth
    blind = compute_blind_score(truth, class_count, closed, rejected)
    if not is_known.any():
        return {"rejected": blind, "unknown_accuracy": blind, "score": blind, "blind_score": blind}
    metrics = {
        "known_accuracy_closed": compute_class_mean(is_correct[is_known], truth[is_known]),
        "known_accuracy": compute_class_mean((is_correct & ~rejected)[is_known], truth[is_known]),
        "rejected": 100 * float(rejected.mean()),
    }
    if is_known.all():
        accuracy = 100 * float(is_correct.mean())
        return metrics | {"accuracy": accuracy, "score": accuracy, "blind_score": blind}
    metrics["unknown_accuracy"] = 100 * float(rejected[~is_known].mean())
    metrics["auroc"] = 100 * float(roc_auc_score(is_known, score))
    metrics["oscr"] = compute_oscr(score[is_known], is_correct[is_known], score[~is_known])
    return metrics | {"h_score": blind, "score": blind, "blind_score": blind}


def compute_calibration_gaps(probabilities: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Compute each bin's predicted minus true number of known images [CALIBRATION_BIN_COUNT], in percent of N.

    The sum of their magnitudes is the expected calibration error. Averaging them first pools several tasks.
    """
    bins = np.minimum((probabilities * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    return 100 * np.bincount(bins, probabilities - is_known, CALIBRATION_BIN_COUNT) / len(is_known)


def compute_clustering_nmi(features: np.ndarray, truth: np.ndarray, seed: int) -> float:
    """Compute the NMI of spherical K-means on unit `features` [N, D], with the true number of classes."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import normalized_mutual_info_score
    from sklearn.preprocessing import normalize

    cluster_count = len(np.unique(truth))
    centres = (
        KMeans(cluster_count, n_init=3 if len(truth) < 10_000 else 1, random_state=seed).fit(features).cluster_centers_
    )
    clusters = np.full(len(truth), -1)
    for _ in range(50):
        previous_clusters, clusters = clusters, (features @ normalize(centres).T).argmax(1)
        if (clusters == previous_clusters).all():
            break
        centres = (clusters == np.arange(cluster_count)[:, None]).astype(features.dtype) @ features
    return 100 * float(normalized_mutual_info_score(truth, clusters))
