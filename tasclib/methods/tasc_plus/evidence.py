"""The first network's inputs: the evidence that an image is of its likeliest class, and not of an unknown one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus import graph, kernel, prototypes
from tasclib.methods.tasc_plus.comparison import ImageComparison

# These are taken from the comparison as they are, at the image's likeliest class.
_CLASS_MEASURES = (
    "smoothed prototype",
    "kernel",
    "joint kernel",
    "source density",
    "distance against source",
    "distance against target",
    "nearest source against any",
    "isolation",
    "votes",
)
FEATURES = (
    *_CLASS_MEASURES,
    "prototype against best",
    "text margin",
    "name gap",
    "kernel gap",
    "logit gap",
    "neighbour agreement",
    "neighbour weight",
    "target class size",
    "source class size",
)
VIEWS = ("own", "relative", "standardised", "neighbourhood", "class")  # the network sees every feature in each
MIN_CONFIDENCE = 0.02  # the minimum weight of an anchor in its class's mean
MIN_SPREAD = 0.01  # of a feature among the confident matches


def compute_margin(scores: Tensor, predicted: Tensor) -> Tensor:
    """Compute by how much [N] the predicted class leads the best other one in `scores` [N, S]; 0 if S is 1."""
    if scores.shape[1] == 1:
        return torch.zeros_like(scores[:, 0])
    other_scores = scores.scatter(1, predicted[:, None], -torch.inf)
    return scores.gather(1, predicted[:, None])[:, 0] - other_scores.amax(1)


def compute_features(state: State, comparison: ImageComparison, logits: Tensor) -> Tensor:
    """Compute the features [N, len(FEATURES)], each at the image's likeliest class."""
    measures, links, predicted = comparison.measures, comparison.links, logits.argmax(1)

    def get_measure(name: str) -> Tensor:
        return measures[name].expand_as(logits).gather(1, predicted[:, None])[:, 0]

    def compute_log_size(sizes: Tensor) -> Tensor:
        return sizes[predicted].clamp(1, int(state["large_class"])).to(logits.dtype).log()

    name_gap = compute_margin(measures["smoothed name"], predicted).clamp(-state["max_name_gap"], state["max_name_gap"])
    agrees = state["anchor_classes"][links.rows] == predicted[:, None]
    target_sizes = state["anchor_classes"].bincount(minlength=logits.shape[1])
    values = {name: get_measure(name) for name in _CLASS_MEASURES} | {
        "prototype against best": get_measure("prototype") - state["best_cosine"][predicted],
        "text margin": state["name_accuracy"] * get_measure("text margin"),
        "name gap": state["name_accuracy"] * name_gap,
        "kernel gap": compute_margin(measures["kernel"], predicted),
        "logit gap": (compute_margin(logits, predicted) + state["min_logit_gap"]).log(),
        "neighbour agreement": agrees.to(logits.dtype).mean(1),
        "neighbour weight": links.weights.mean(1),
        "target class size": compute_log_size(target_sizes),
        "source class size": compute_log_size(state["source_sizes"]),
    }
    return torch.stack([values[name] for name in FEATURES], dim=1)


def fit_evidence(state: State, anchors: ImageComparison, logits: Tensor) -> dict[str, Tensor]:
    """Fit the reference statistics: the features of the anchors' neighbours, classes and confident matches."""
    predicted, confidence = logits.argmax(1), state["match_confidence"][:, None]
    state_update = {
        "anchor_classes": predicted,
        "best_cosine": kernel.average_nearest(state, anchors.measures["prototype"].T),
    }
    image_features = compute_features({**state, **state_update}, anchors, logits)
    membership = F.one_hot(predicted, logits.shape[1]).to(image_features.dtype)
    match_weights = prototypes.balance_weights(membership * confidence).sum(1)
    reference = match_weights @ image_features
    spread = (match_weights @ (image_features - reference).square()).sqrt() + MIN_SPREAD
    weights = membership * (confidence + MIN_CONFIDENCE)
    class_offsets = weights.T @ (image_features - reference) / weights.sum(0).clamp_min(MIN_CONFIDENCE)[:, None]
    state_update |= {"reference_features": reference, "reference_spread": spread, "class_offsets": class_offsets}
    return state_update | {"smoothed_features": graph.smooth_values(image_features, anchors.links)}


def compute_inputs(state: State, comparison: ImageComparison, logits: Tensor) -> Tensor:
    """Compute the network's inputs, [N, len(VIEWS) * len(FEATURES)].

    The first view is the image's features. The others are its own, its neighbourhood's and its class's, each minus
    those of this target's confident matches, which adapts the decision to a shift between the domains.
    "standardised" also divides by the matches' standard deviation.
    """
    image_features, reference = compute_features(state, comparison, logits), state["reference_features"]
    views = {
        "own": image_features,
        "relative": image_features - reference,
        "standardised": ((image_features - reference) / state["reference_spread"]).asinh(),
        "neighbourhood": graph.blend_with_neighbours(image_features, comparison.links, state["smoothed_features"])
        - reference,
        "class": state["class_offsets"][logits.argmax(1)],
    }
    return torch.cat([views[name] for name in VIEWS], dim=1)
