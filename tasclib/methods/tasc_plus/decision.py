"""The probability that an image is known, and the threshold below which it is rejected.

Two small networks run in sequence. The first reads the image's `evidence`, and the second its `context`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus import context, evidence
from tasclib.methods.tasc_plus.comparison import ImageComparison

FIRST, SECOND = "first_", "second_"  # the prefixes of each network's weights
# A small target can't show its share of unknown images, which then have no neighbours that reveal them. Between
# these numbers of anchors, the threshold moves from a fixed one to the one that follows the share.
SMALL_TARGET_SIZE, LARGE_TARGET_SIZE, SMALL_TARGET_THRESHOLD = 25, 50, 0.7


class DecisionResult(NamedTuple):
    """The result of `fit_decision`."""

    state: dict[str, Tensor]
    known: Tensor  # [A], each anchor's probability of being of a source class


def add_prefix(prefix: str, weights: State) -> dict[str, Tensor]:
    """Prefix one network's weights with the name that they have in a state."""
    return {prefix + name: value for name, value in weights.items()}


def select_network(state: State, prefix: str) -> dict[str, Tensor]:
    """Extract one network's weights from a state."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def standardise_inputs(weights: State, inputs: Tensor) -> Tensor:
    """Express `inputs` [N, F] in standard deviations of the training tasks. A scale of zero disables an input."""
    deviations = (inputs - weights["input_mean"]) * weights["input_scale"]
    return deviations.clamp(-weights["max_deviations"], weights["max_deviations"])


def apply_network(weights: State, standardised: Tensor) -> Tensor:
    """Compute log-odds [N] of "known" from inputs [N, F], with a linear term and one hidden layer."""
    hidden = (standardised @ weights["hidden_weights"] + weights["hidden_bias"]).relu()
    return standardised @ weights["linear_weights"] + hidden @ weights["output_weights"] + weights["output_bias"]


def apply_calibrated_network(weights: State, inputs: Tensor) -> Tensor:
    """Compute one network's log-odds [N] for `inputs` [N, F], after Platt scaling."""
    slope, intercept = weights["calibration"]
    return slope * apply_network(weights, standardise_inputs(weights, inputs)) + intercept


def compute_first_log_odds(state: State, comparison: ImageComparison, logits: Tensor) -> Tensor:
    """Compute the first network's log-odds [N] from each image's evidence."""
    return apply_calibrated_network(select_network(state, FIRST), evidence.compute_inputs(state, comparison, logits))


def compute_log_odds(state: State, comparison: ImageComparison, logits: Tensor) -> Tensor:
    """Compute the log-odds [N] that each image is known. Without a second network, return the first one's."""
    first, second = compute_first_log_odds(state, comparison, logits), select_network(state, SECOND)
    if not second:
        return first
    in_context = apply_calibrated_network(second, context.compute_inputs(state, first, logits, comparison.links))
    # That the target had few unknown images says nothing for a new image which is unlike all of it.
    return torch.lerp(torch.minimum(first, in_context), in_context, comparison.measures["coverage"][:, 0])


def compute_threshold(share: Tensor, rule: Tensor) -> Tensor:
    """Compute the rejection threshold for a target with this `share` of unknown images.

    `rule` is (minimum, maximum, saturation share): the threshold is proportional to the share until it saturates.
    The minimum lets a clearly unknown image be rejected even by a model whose target had none.
    """
    min_threshold, max_threshold, saturation_share = rule
    return torch.maximum(min_threshold, max_threshold * (share / saturation_share).clamp_max(1))


def fit_decision(state: State, anchors: ImageComparison, logits: Tensor) -> DecisionResult:
    """Fit both networks' reference statistics and the threshold to the anchors and their `logits` [A, S]."""
    state_update = evidence.fit_evidence(state, anchors, logits)
    first = compute_first_log_odds({**state, **state_update}, anchors, logits)
    state_update |= context.fit_context(state, first, logits, anchors.links)
    known = compute_log_odds({**state, **state_update}, anchors, logits).sigmoid()
    share_threshold = compute_threshold(1 - known.mean(), state["threshold_rule"])
    small_target_weight = min(1.0, max(0.0, (LARGE_TARGET_SIZE - len(known)) / (LARGE_TARGET_SIZE - SMALL_TARGET_SIZE)))
    state_update["threshold"] = share_threshold.lerp(torch.tensor(SMALL_TARGET_THRESHOLD), small_target_weight)
    state_update["score_is_probability"] = torch.tensor(True)
    return DecisionResult(state_update, known)
