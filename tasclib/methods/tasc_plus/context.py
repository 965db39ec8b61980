"""The second network's inputs: an image's first log-odds, beside those of its neighbours, its class and the target.

Unknown images form clusters. An uncertain image among accepted neighbours, in a target whose other uncertain images
are as scattered, is more likely an atypical member of its class.
"""

import torch
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus import graph

IMAGE_FEATURES = (
    "log-odds",
    "smoothed probability",
    "smoothed log-odds",
    "neighbours",
    "their neighbours",
    "confidence",
)
CLASS_FEATURES = ("known share", "best log-odds", "known size", "size")
TARGET_FEATURES = (
    *("unknown share", "its logarithm", "unknown neighbours", "their unknown neighbours", "unknown log-odds"),
    *("known log-odds", "plainly unknown share", "present classes", "crowding", "unknown confidence"),
)
SHARE_EPSILON = 0.01  # added to a share under a logarithm
UNKNOWN_PROBABILITY_EXPONENT = 4  # the power of the probability of "unknown" that counts only the confident cases
HALF_PRESENCE_FRACTION = 0.2  # a class with this part of the typical number of known images counts as half present


def _stack_known_scores(state: State, log_odds: Tensor) -> Tensor:
    """Return the probability and the clamped log-odds, [N, 2]."""
    return torch.stack([log_odds.sigmoid(), log_odds.clamp(-state["max_log_odds"], state["max_log_odds"])], dim=1)


def _compute_image_features(state: State, log_odds: Tensor, logits: Tensor, links: graph.Neighbours) -> Tensor:
    """Return [N, len(IMAGE_FEATURES)]."""
    known_scores = _stack_known_scores(state, log_odds)
    smoothed = graph.blend_with_neighbours(known_scores, links, state["smoothed_known"])
    neighbourhood = state["known_around"][links.rows].mean(1)
    return torch.column_stack([known_scores[:, 1], smoothed, neighbourhood, logits.softmax(1).amax(1)])


def _compute_shrunk_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Compute a weighted mean, shrunk towards zero where the weights sum to few images."""
    return values @ weights / (weights.sum() + 1)


def _compute_typical_size(sizes: Tensor) -> Tensor:
    """Compute the size of the average image's class."""
    return sizes.square().sum() / sizes.sum().clamp_min(SHARE_EPSILON)


def fit_context(state: State, log_odds: Tensor, logits: Tensor, links: graph.Neighbours) -> dict[str, Tensor]:
    """Summarise the anchors' first log-odds [A] by neighbourhood, by class and as a whole."""
    known_scores, predicted, class_count = _stack_known_scores(state, log_odds), logits.argmax(1), logits.shape[1]
    known, clamped_log_odds = known_scores.T
    unknown = 1 - known
    state_update = {
        "smoothed_known": graph.smooth_values(known_scores, links),
        "known_around": torch.stack([known, known[links.rows].mean(1)], dim=1),
    }

    sizes, known_sizes = predicted.bincount(minlength=class_count).float(), predicted.bincount(known, class_count)
    typical_size = _compute_typical_size(known_sizes)
    class_features = {
        "known share": (known_sizes + 0.5) / (sizes + 1),
        "best log-odds": (-state["max_log_odds"])
        .repeat(class_count)
        .scatter_reduce(0, predicted, clamped_log_odds, "amax"),
        "known size": ((known_sizes + 1) / (typical_size + 1)).log(),
        "size": ((sizes + 1) / (typical_size + 1)).log(),
    }

    image_features = dict(
        zip(IMAGE_FEATURES, _compute_image_features({**state, **state_update}, log_odds, logits, links).T)
    )
    confident_unknown = (1 - image_features["smoothed probability"]) ** UNKNOWN_PROBABILITY_EXPONENT
    target_features = {
        "unknown share": unknown.mean(),
        "its logarithm": (unknown.mean() + SHARE_EPSILON).log(),
        "unknown neighbours": _compute_shrunk_mean(1 - image_features["neighbours"], unknown),
        "their unknown neighbours": _compute_shrunk_mean(1 - image_features["their neighbours"], unknown),
        "unknown log-odds": _compute_shrunk_mean(clamped_log_odds, unknown),
        "known log-odds": _compute_shrunk_mean(clamped_log_odds, known),
        "plainly unknown share": (confident_unknown.mean() + SHARE_EPSILON).log(),
        "present classes": (known_sizes / (known_sizes + HALF_PRESENCE_FRACTION * (typical_size + 1))).mean(),
        "crowding": ((_compute_typical_size(sizes) + 1) / (typical_size + 1)).log(),
        "unknown confidence": _compute_shrunk_mean(image_features["confidence"], unknown),
    }
    state_update["class_context"] = torch.stack([class_features[name] for name in CLASS_FEATURES], dim=1)
    state_update["target_context"] = torch.stack([target_features[name] for name in TARGET_FEATURES])
    return state_update


def compute_inputs(state: State, log_odds: Tensor, logits: Tensor, links: graph.Neighbours) -> Tensor:
    """Compute the image, class and target features [N, F] from the first `log_odds` [N] and the `logits` [N, S]."""
    image_features = _compute_image_features(state, log_odds, logits, links)
    class_features = state["class_context"][logits.argmax(1)]
    return torch.cat([image_features, class_features, state["target_context"].expand(len(logits), -1)], dim=1)
