"""Measures against single source and target images: kernel ridge regression, distance ratios and votes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.embeddings.means import class_means
from tasclib.methods.model import State

SOURCE_RIDGE, JOINT_RIDGE = 0.05, 0.3
REGRESSION_KEYS = ("source_dual", "joint_dual", "joint_held_out")  # in the state
_ABSENT = -2.0  # below every cosine


def project_images(state: State, images: Tensor) -> Tensor:
    """Project `images` [N, D] to unit vectors in the kernel's space."""
    return F.normalize((images - state["centre"]) @ state["kernel_metric"])


def compute_gaussian_kernel(cosines: Tensor) -> Tensor:
    """Compute the kernel exp(-|x - y|² / 2) of unit vectors from their cosines."""
    return (cosines - 1).exp_()


def fit_ridge_regression(points: Tensor, values: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Regress `values` [N, S] on a Gaussian kernel of `points` [N, D], with two [N, N] matrices in memory at most.

    Returns the dual coefficients [N, S], and each row's leave-one-out prediction [N, S].
    """
    matrix = compute_gaussian_kernel(points @ points.T)
    matrix.diagonal().add_(ridge)
    matrix = torch.linalg.cholesky(matrix)
    inverse = torch.cholesky_inverse(matrix)
    del matrix
    coefficients = inverse @ values
    return coefficients, values - coefficients / inverse.diagonal()[:, None]


def compute_log_distance(state: State, cosines: Tensor) -> Tensor:
    """Compute the logarithm of the cosine distance, whose differences are independent of scale."""
    return (1 - cosines).clamp_min(state["min_distance"]).log()


def average_nearest(state: State, cosines: Tensor) -> Tensor:
    """Average the largest `cosines` along the last axis, without absent ones. The result is 0 if all are absent."""
    best = cosines.topk(min(int(state["nearest"]), cosines.shape[-1])).values
    is_present = best > _ABSENT
    return (best * is_present).sum(-1) / is_present.sum(-1).clamp_min(1)


def average_nearest_by_class(state: State, cosines: Tensor) -> Tensor:
    """Compute `average_nearest` [N, S] within each class, from `cosines` [N, M] to source images sorted by class."""
    by_class = cosines.split(state["source_sizes"].tolist(), dim=1)
    return torch.stack([average_nearest(state, part) for part in by_class], dim=1)


def _compute_votes(state: State, source_cosines: Tensor) -> Tensor:
    """Compute the fraction [N, S] of each class's source images that have the image among their nearest anchors."""
    votes = ((source_cosines - state["vote_cosine"]) / state["vote_softness"]).sigmoid()
    return torch.stack([part.mean(1) for part in votes.split(state["source_sizes"].tolist(), dim=1)], dim=1)


def fit_kernel(state: State, source: Tensor, labels: Tensor, metric: Tensor) -> dict[str, Tensor]:
    """Fit two regressions of the one-hot labels, and the reference levels of distances and votes.

    The first regression sees `source` [M, D] alone, which must be sorted by class. The joint one also sees the
    anchors, with zeros for labels, so it falls wherever the target is denser than the source.
    """
    source_count, class_count = len(source), len(state["prototypes"])
    space = {"centre": state["centre"], "kernel_metric": metric}
    points = project_images(space, torch.cat([source + state["shift"], state["images"]]))
    one_hot = F.one_hot(labels, class_count).float()
    source_dual, _ = fit_ridge_regression(points[:source_count], one_hot, SOURCE_RIDGE)
    with_zeros = torch.cat([one_hot, one_hot.new_zeros(len(points) - source_count, class_count)])
    joint_dual, joint_held_out = fit_ridge_regression(points, with_zeros, JOINT_RIDGE)

    cosines = (points @ points.T).fill_diagonal_(_ABSENT)
    sizes, source_cosines = labels.bincount(minlength=class_count), cosines[source_count:, :source_count]
    within_source = average_nearest_by_class({**state, "source_sizes": sizes}, cosines[:source_count, :source_count])
    state_update = {
        "kernel_metric": metric,
        "points": points,
        "source_sizes": sizes,
        "source_dual": source_dual,
        "joint_dual": joint_dual,
        "joint_held_out": joint_held_out[source_count:].clone(),
        "source_distance": compute_log_distance(state, class_means(within_source, labels, class_count).diagonal()),
        "typical_distance": compute_log_distance(state, cosines[source_count:].amax(1)).median(),
        "vote_cosine": source_cosines.topk(min(int(state["nearest"]), len(source_cosines)), dim=0).values[-1].clone(),
    }
    return state_update | {"most_votes": _compute_votes({**state, **state_update}, source_cosines).amax(0)}


def compute_measures(state: State, images: Tensor, anchor_rows: Tensor) -> dict[str, Tensor]:
    """Measure `images` [N, D] against each class [N, S], or overall [N, 1]. An anchor is not compared with itself."""
    source_count, is_anchor = len(state["source_dual"]), anchor_rows >= 0
    cosines = project_images(state, images) @ state["points"].T
    kernel = compute_gaussian_kernel(cosines)
    joint = torch.where(is_anchor[:, None], state["joint_held_out"][anchor_rows], kernel @ state["joint_dual"])

    cosines[is_anchor, source_count + anchor_rows[is_anchor]] = _ABSENT
    source_cosines, target_cosines = cosines[:, :source_count], cosines[:, source_count:]
    class_distance = compute_log_distance(state, average_nearest_by_class(state, source_cosines))
    nearest_distance = compute_log_distance(state, cosines.amax(1, keepdim=True))
    return {
        "kernel": kernel[:, :source_count] @ state["source_dual"],
        "joint kernel": joint,
        "source density": joint.sum(1, keepdim=True) - source_count / len(state["points"]),
        "distance against source": class_distance - state["source_distance"],
        "distance against target": class_distance
        - compute_log_distance(state, average_nearest(state, target_cosines))[:, None],
        "nearest source against any": compute_log_distance(state, source_cosines.amax(1, keepdim=True))
        - nearest_distance,
        "isolation": nearest_distance - state["typical_distance"],
        "votes": (_compute_votes(state, source_cosines) / state["most_votes"] + state["min_votes"]).log(),
    }
