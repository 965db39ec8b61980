"""The class prototypes: the source's class means, translated by the shift between the domains."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.embeddings.means import class_means
from tasclib.methods.model import State
from tasclib.methods.tasc_plus import words

ROUNDS = 3
NAME_SCALE, PROTOTYPE_SCALE = 50.0, 15.0  # in the logits that match images to classes
GOOD_MATCH_QUANTILE = 0.75  # of the cosines to the matched prototypes
COSINE_TOLERANCE, MARGIN_TOLERANCE = 0.1, 0.01  # a match that is worse by this much counts e times less
HALF_WEIGHT_MATCH_COUNT = 3  # a class with this many matches counts half
_MIN_DIVERSITY = 0.05  # keeps the variance finite where one class has all the matches
_EPSILON = 1e-9


def project_images(state: State, images: Tensor) -> Tensor:
    """Project `images` [N, D] to unit vectors in the prototypes' space."""
    return F.normalize((images - state["centre"]) @ state["metric"])


def _translate_prototypes(state: State, means: Tensor, shift: Tensor) -> dict[str, Tensor]:
    centre = (state["target_mean"] + means.mean(0) + shift) / 2
    return {"shift": shift, "centre": centre, "prototypes": F.normalize((means + shift - centre) @ state["metric"])}


def compute_match_confidence(state: State) -> Tensor:
    """Compute the confidence [A, S], at most 1, that each anchor is of each class, by its prototype and its name."""
    smoothed, margins = state["smoothed_images"], state["smoothed_margins"]
    cosines, accuracy = project_images(state, smoothed) @ state["prototypes"].T, state["name_accuracy"]
    logits = NAME_SCALE * accuracy**2 * words.compute_name_scores(state, smoothed) + PROTOTYPE_SCALE * cosines
    probabilities = logits.softmax(1)
    good_cosine = (probabilities * cosines).sum(1).quantile(GOOD_MATCH_QUANTILE)
    image_term = (cosines - good_cosine).clamp_max(0) / COSINE_TOLERANCE
    name_term = accuracy * (margins - state["source_margin"]).clamp_max(0) / MARGIN_TOLERANCE
    log_confidence = logits.log_softmax(1) + image_term + name_term
    return (log_confidence - log_confidence.max()).exp().clamp_min(_EPSILON)


def balance_weights(confidence: Tensor) -> Tensor:
    """Convert `confidence` to weights [A, S] that sum to 1. Classes weigh equally, unless they have few matches."""
    weights = confidence / (confidence.sum(0) + HALF_WEIGHT_MATCH_COUNT)
    return weights / weights.sum()


def estimate_shift(images: Tensor, weights: Tensor, means: Tensor, sizes: Tensor, variance: Tensor) -> Tensor:
    """Estimate the mean offset [D] from the class `means` [S, D] to their matches among `images` [A, D].

    The James-Stein rule shrinks it towards zero, as far as the classes' disagreement or the sampling error explains
    it. `sizes` [S] and `variance` are those of the source's classes.
    """
    class_weights = weights.sum(0)
    offsets = weights.T @ images / class_weights[:, None] - means
    shift = class_weights @ offsets
    squares = class_weights.square()
    disagreement = squares @ (offsets - shift).square().sum(1) / (1 - squares.sum()).clamp_min(_MIN_DIVERSITY)
    sampling_error = variance * (weights.sum(1).square().sum() + (squares / sizes).sum())
    noise_level = torch.maximum(disagreement, sampling_error)
    return shift * (1 - noise_level / shift.square().sum().clamp_min(_EPSILON)).clamp_min(0)


def fit_prototypes(state: State, source: Tensor, labels: Tensor, rounds: int = ROUNDS) -> dict[str, Tensor]:
    """Alternately match the anchors to the classes of `source` [M, D] and estimate the shift, starting from zero."""
    class_count = len(state["names"])
    means, sizes = class_means(source, labels, class_count), labels.bincount(minlength=class_count)
    variance = (source - means[labels]).square().sum(1).mean()
    state_update = _translate_prototypes(state, means, torch.zeros_like(means[0]))
    for _ in range(rounds):
        weights = balance_weights(compute_match_confidence({**state, **state_update}))
        state_update = _translate_prototypes(
            state, means, estimate_shift(state["images"], weights, means, sizes, variance)
        )
    return state_update | {"match_confidence": compute_match_confidence({**state, **state_update}).sum(1)}
