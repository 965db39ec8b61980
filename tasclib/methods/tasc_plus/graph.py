"""A metric that shrinks the variation inside classes, and smoothing over the target's neighbours in that metric."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus.constants import COPY_COSINE

MIN_TYPICAL_COSINE = 0.1
SCATTER_NEIGHBOURS = 3  # approximate an unlabelled image's class
SMOOTHING_STEPS = 8
_QUERY_BATCH_SIZE = 1_024


class Neighbours(NamedTuple):
    """Each image's nearest anchors."""

    rows: Tensor  # [N, k]
    weights: Tensor  # [N, k]


def find_nearest(
    queries: Tensor, anchors: Tensor, neighbour_count: int, copy_cosine: float = COPY_COSINE
) -> tuple[Tensor, Tensor]:
    """Find the cosines and rows [N, neighbour_count] of each query's nearest anchors. A copy gets the cosine -1."""
    results = []
    for batch in queries.split(_QUERY_BATCH_SIZE):
        cosines = batch @ anchors.T
        cosines[cosines > copy_cosine] = -1
        results.append(cosines.topk(min(neighbour_count, len(anchors))))
    return torch.cat([batch.values for batch in results]), torch.cat([batch.indices for batch in results])


def compute_scatter(residuals: Tensor) -> Tensor:
    """Compute the covariance [D, D] of `residuals` [N, D] about zero."""
    return residuals.T @ residuals / len(residuals)


def compute_neighbour_scatter(images: Tensor) -> Tensor:
    """Compute the covariance [D, D] of unlabelled `images` [N, D] about the mean of their nearest neighbours.

    It is scaled by N / (N + D), because in a small set the neighbours are often of other classes.
    """
    image_count, width = images.shape
    centred = F.normalize(images - images.mean(0))
    _, rows = find_nearest(centred, centred, SCATTER_NEIGHBOURS)
    return compute_scatter(images - F.embedding_bag(rows, images, mode="mean")) * image_count / (image_count + width)


def compute_whitening(covariance: Tensor, shrinkage: float) -> Tensor:
    """Compute W [D, D] with W Wᵀ = (covariance / its mean variance + shrinkage · I)⁻¹."""
    identity = torch.eye(len(covariance))
    mean_variance = covariance.diagonal().mean().clamp_min(torch.finfo().eps ** 2)
    factor = torch.linalg.cholesky(covariance / mean_variance + shrinkage * identity)
    return torch.linalg.solve_triangular(factor, identity, upper=False).T.contiguous()


def fit_graph(images: Tensor, metric: Tensor) -> dict[str, Tensor]:
    """Fit the nearest-neighbour graph of the anchors [A, D] under `metric` [D, D]."""
    mean = images.mean(0)
    nodes = F.normalize((images - mean) @ metric)
    cosines, _ = find_nearest(nodes, nodes, 1)
    return {
        "target_mean": mean,
        "metric": metric,
        "nodes": nodes,
        "typical_cosine": cosines.median().clamp_min(MIN_TYPICAL_COSINE),
    }


def find_neighbours(state: State, images: Tensor) -> Neighbours:
    """Link `images` [N, D] to the graph. An image that is unlike every anchor gets weights near zero."""
    queries = F.normalize((images - state["target_mean"]) @ state["metric"])
    cosines, rows = find_nearest(queries, state["nodes"], int(state["neighbours"]), float(state["copy_cosine"]))
    closeness = (cosines / state["typical_cosine"]).clamp(0, 1)
    return Neighbours(rows, state["neighbour_weight"] * closeness ** state["fall_off"])


def blend_with_neighbours(values: Tensor, links: Neighbours, anchor_values: Tensor) -> Tensor:
    """Average each image's `values` [N, F] with its neighbours' rows of `anchor_values` [A, F]."""
    neighbour_sum = F.embedding_bag(links.rows, anchor_values, mode="sum", per_sample_weights=links.weights)
    return (values + neighbour_sum) / (1 + links.weights.sum(1, keepdim=True))


def smooth_values(values: Tensor, links: Neighbours) -> Tensor:
    """Blend the anchors' `values` [A, F] repeatedly, until each row is near its fixed point."""
    smoothed = values
    for _ in range(SMOOTHING_STEPS):
        smoothed = blend_with_neighbours(values, links, smoothed)
    return smoothed
