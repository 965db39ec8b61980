"""The class logits: a weighted sum of similarity scores and of the target's class priors."""

import torch
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus import graph
from tasclib.methods.tasc_plus.comparison import ImageComparison
from tasclib.methods.tasc_plus.prototypes import NAME_SCALE

TERMS = ("smoothed prototype", "kernel", "smoothed kernel", "name", "smoothed name", "scarcity", "crowding")
IMAGE_SCALE = 8.0  # of the prototypes and of the kernel, in the initial logits that the priors come from
SINKHORN_STEPS = 10
MAX_CROWDING = 4.0  # in logits


def compute_class_priors(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compute two log-priors [S], both at most 0, from the anchors' initial `logits` [A, S].

    The first is low for a class with few images, which may be absent. The second is what Sinkhorn's scaling
    subtracts from a class with more than the typical number, which may be absorbing other classes' images.
    """
    counts = logits.softmax(1).sum(0)
    typical_size = counts.square().sum() / counts.sum()  # the size of the average image's class
    scarcity = ((counts + 1) / (typical_size + 1)).log().clamp_max(0)
    crowding = torch.zeros_like(counts)
    for _ in range(SINKHORN_STEPS):
        excess = ((logits + crowding).softmax(1).sum(0) / typical_size).log()
        crowding = (crowding - excess).clamp(-MAX_CROWDING, 0)
    return scarcity, crowding


def compute_initial_logits(state: State, comparison: ImageComparison) -> Tensor:
    """Compute logits [N, S] with fixed weights and no priors."""
    measures = comparison.measures
    image_logits = IMAGE_SCALE * (measures["smoothed prototype"] + measures["kernel"])
    name_logits = NAME_SCALE * state["name_accuracy"] ** 2 * measures["smoothed name"]
    return image_logits + name_logits


def fit_class_priors(state: State, anchors: ImageComparison) -> dict[str, Tensor]:
    """Fit the class priors and the smoothed kernel scores to the anchors' comparison."""
    scarcity, crowding = compute_class_priors(compute_initial_logits(state, anchors))
    smoothed_kernel = graph.smooth_values(anchors.measures["kernel"], anchors.links)
    return {"scarcity": scarcity, "crowding": crowding, "smoothed_kernel": smoothed_kernel}


def compute_class_terms(state: State, comparison: ImageComparison) -> Tensor:
    """Compute the terms [N, S, len(TERMS)] whose product with `class_weights` gives the logits."""
    measures, name_weight = comparison.measures, state["name_accuracy"] ** 2
    terms = {
        "smoothed prototype": measures["smoothed prototype"],
        "kernel": measures["kernel"],
        "smoothed kernel": graph.blend_with_neighbours(measures["kernel"], comparison.links, state["smoothed_kernel"]),
        "name": name_weight * measures["name"],
        "smoothed name": name_weight * measures["smoothed name"],
        "scarcity": state["scarcity"],
        "crowding": state["crowding"],
    }
    return torch.stack(torch.broadcast_tensors(*(terms[name] for name in TERMS)), dim=2)


def compute_class_logits(state: State, comparison: ImageComparison) -> Tensor:
    """Compute logits [N, S], whose softmax is the probability of each class given that the image is known."""
    return compute_class_terms(state, comparison) @ state["class_weights"]
