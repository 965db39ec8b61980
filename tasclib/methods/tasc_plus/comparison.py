"""Similarity measures between every image and every class. Nothing here uses the fitted weights."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from tasclib.embeddings.means import class_means
from tasclib.methods.model import State
from tasclib.methods.tasc_plus import anchors, graph, kernel, prototypes, words
from tasclib.problem import Problem

GRAPH_SHRINKAGE, KERNEL_SHRINKAGE = 1.0, 3.0
TOTAL_SCATTER = 0.3  # its weight in the kernel's metric, so that no few directions dominate a distance
SHIFT_SCATTER = 0.1  # the weight of the shift's own direction there, since its size differs among images


class ImageComparison(NamedTuple):
    """The measures of N images, before any fitted weight is applied."""

    measures: dict[str, Tensor]  # each [N, S], or [N, 1] if it is the same for all classes
    links: graph.Neighbours
    smoothed: Tensor  # [N, D], each image blended with its neighbours


def compute_within_scatter(source: Tensor, labels: Tensor) -> Tensor:
    """Compute the covariance [D, D] of the source images [M, D] about their class means."""
    return graph.compute_scatter(source - class_means(source, labels, int(labels.max()) + 1)[labels])


def fit_smoothing(
    state: State, within_class_scatter: Tensor, disabled_parts: Collection[str] = ()
) -> dict[str, Tensor]:
    """Fit the anchors' graph, and smooth their embeddings and text margins over it."""
    images = state["images"]
    covariance = (
        torch.zeros_like(within_class_scatter)
        if "whitening" in disabled_parts
        else within_class_scatter + graph.compute_neighbour_scatter(images)
    )
    state_update = graph.fit_graph(images, graph.compute_whitening(covariance, GRAPH_SHRINKAGE))
    if "graph" in disabled_parts:
        state_update["neighbour_weight"] = torch.tensor(0.0)
    links = graph.find_neighbours({**state, **state_update}, images)
    state_update["smoothed_images"] = graph.smooth_values(images, links)
    state_update["smoothed_margins"] = graph.smooth_values(words.compute_text_margins(state, images), links)
    return state_update


def compute_kernel_metric(state: State, source: Tensor, within_class_scatter: Tensor) -> Tensor:
    """Compute the kernel's metric [D, D]. It treats both domains alike, so that their distances are comparable."""
    total = graph.compute_scatter(torch.cat([source - source.mean(0), state["images"] - state["target_mean"]]))
    along_shift = torch.outer(state["shift"], state["shift"])
    return graph.compute_whitening(
        within_class_scatter + TOTAL_SCATTER * total + SHIFT_SCATTER * along_shift, KERNEL_SHRINKAGE
    )


def fit_comparison(problem: Problem, seed: int = 0, disabled_parts: Collection[str] = ()) -> dict[str, Tensor]:
    """Fit the state that `compare` needs. `disabled_parts` are names from `PLUS_PARTS`."""
    state, source, labels = anchors.fit_anchors(problem, seed, merge="duplicates" not in disabled_parts)
    within_class_scatter = compute_within_scatter(source, labels)
    state |= words.fit_words(state, problem, source, labels, disabled_parts)
    state |= fit_smoothing(state, within_class_scatter, disabled_parts)
    state |= prototypes.fit_prototypes(
        state, source, labels, rounds=0 if "shift" in disabled_parts else prototypes.ROUNDS
    )
    metric = (
        torch.eye(len(within_class_scatter))
        if "whitening" in disabled_parts
        else compute_kernel_metric(state, source, within_class_scatter)
    )
    state |= kernel.fit_kernel(state, source, labels, metric)
    if "kernel" in disabled_parts:  # so that no later stage, such as the class priors, can read the regressions
        state |= {name: torch.zeros_like(state[name]) for name in kernel.REGRESSION_KEYS}
    return state


def compare_images(state: State, images: Tensor) -> ImageComparison:
    """Measure unit vectors [N, D] against the fitted source and anchors. No image affects another."""
    images, anchor_rows = anchors.match_anchors(state, images)
    links = graph.find_neighbours(state, images)
    smoothed = graph.blend_with_neighbours(images, links, state["smoothed_images"])
    smoothed_margins = graph.blend_with_neighbours(
        words.compute_text_margins(state, images), links, state["smoothed_margins"]
    )
    measures = kernel.compute_measures(state, images, anchor_rows) | {
        "prototype": prototypes.project_images(state, images) @ state["prototypes"].T,
        "smoothed prototype": prototypes.project_images(state, smoothed) @ state["prototypes"].T,
        "name": words.compute_name_scores(state, images),
        "smoothed name": words.compute_name_scores(state, smoothed),
        "text margin": smoothed_margins - state["forgiven"] * state["source_margin"],
        "coverage": torch.where(anchor_rows >= 0, 1.0, links.weights.amax(1))[:, None],  # by the fitted target
    }
    return ImageComparison(measures, links, smoothed)
