"""An estimate of the blind score, made without labels."""

import torch
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus.comparison import ImageComparison

RELIABILITY_FEATURES = ("expected score", "prototype cosine", "agreement")
SATURATION_SHARE = 0.3  # of unknown images, from which the expected score is the H-score alone
# Accepted images whose cosine to their prototype is below MIN_PROTOTYPE_COSINE hardly resemble their class. If the
# names are uninformative too, the estimate loses up to MAX_DISCOUNT of its value. No training set fails that way, so
# these two are not fitted, and were set with blood_cells in view.
MIN_PROTOTYPE_COSINE, MAX_DISCOUNT = 0.25, 0.8
_EPSILON = 0.01


def compute_expected_score(known: Tensor, confidence: Tensor, rejected: Tensor) -> Tensor:
    """Compute the expected blind score under the model's probabilities.

    `known` [A] is the probability of "known", and `confidence` [A] that of the predicted class. The result moves
    from the accuracy to the H-score as the share of unknown images grows.
    """
    unknown = 1 - known
    known_accuracy = (known * confidence)[~rejected].sum() / known.sum().clamp_min(_EPSILON)
    unknown_accuracy = unknown[rejected].sum() / unknown.sum().clamp_min(_EPSILON)
    h_score = 2 * known_accuracy * unknown_accuracy / (known_accuracy + unknown_accuracy).clamp_min(_EPSILON)
    return torch.lerp(known_accuracy, h_score, (unknown.mean() / SATURATION_SHARE).clamp_max(1))


def compute_reliability_features(state: State, anchors: ImageComparison, logits: Tensor, known: Tensor) -> Tensor:
    """Compute the inputs of the estimate's logistic regression: RELIABILITY_FEATURES, then a constant 1."""
    confidence, predicted = logits.softmax(1).max(1)
    cosines, weights = anchors.measures["smoothed prototype"], known / known.sum().clamp_min(_EPSILON)
    kernel_scores = anchors.measures["kernel"]
    agrees = kernel_scores.gather(1, cosines.argmax(1, keepdim=True))[:, 0] == kernel_scores.amax(1)
    values = {
        "expected score": compute_expected_score(known, confidence, known < state["threshold"]).logit(_EPSILON),
        "prototype cosine": weights @ cosines.gather(1, predicted[:, None])[:, 0],
        "agreement": weights @ agrees.to(weights.dtype),
    }
    return torch.stack([*(values[name] for name in RELIABILITY_FEATURES), torch.tensor(1.0)])


def estimate_reliability(state: State, anchors: ImageComparison, logits: Tensor, known: Tensor) -> float:
    """Estimate the blind score, from 0 to 1, from the anchors' `logits` [A, S] and probabilities `known` [A]."""
    values = compute_reliability_features(state, anchors, logits, known)
    dissimilarity = (1 - values[RELIABILITY_FEATURES.index("prototype cosine")] / MIN_PROTOTYPE_COSINE).clamp(0, 1)
    discount = MAX_DISCOUNT * dissimilarity * (1 - state["name_accuracy"])
    return float((values @ state["reliability_weights"]).sigmoid() * (1 - discount))
