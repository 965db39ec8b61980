"""The images that the model retains: a sample of each domain, with near-duplicates merged."""

import torch
from torch import Tensor

from tasclib.embeddings.means import class_means
from tasclib.methods.model import State
from tasclib.methods.tasc_plus.constants import COPY_COSINE, get_initial_state
from tasclib.problem import Problem

MAX_ANCHORS = 4_000  # the other target images are predicted as new images are
SOURCE_BUDGET = 2_000  # shared equally among the classes
MIN_CLASS_QUOTA = 10  # even where that takes the total above SOURCE_BUDGET
MAX_SOURCE_IMAGES = 10_000  # overrides the quota, since the kernel's memory grows with the square of this
DUPLICATE_DISTANCE = 0.25  # squared, as a part of the variance inside a source class


def compute_duplicate_cosine(source: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Compute the cosine above which two images are duplicates. It is higher where a class's images are much alike."""
    residuals = source - class_means(source, labels, class_count)[labels]
    variance = residuals.square().sum() / max(1, len(source) - class_count)
    return (1 - DUPLICATE_DISTANCE * variance / 2).clamp_max(COPY_COSINE)


def drop_duplicates(images: Tensor, cosine: Tensor) -> Tensor:
    """Drop the unit vectors [N, D] whose cosine to an earlier one is above `cosine`."""
    is_duplicate = (images @ images.T > cosine).tril(-1).any(1)
    return images[~is_duplicate]


def _sample_rows(images: Tensor, max_count: int, generator: torch.Generator) -> Tensor:
    if len(images) <= max_count:
        return images
    return images[torch.randperm(len(images), generator=generator)[:max_count]]


def fit_anchors(problem: Problem, seed: int = 0, merge: bool = True) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Sample both domains. Without `merge`, only exact copies count as duplicates.

    Returns the initial state, with the anchors as `images` [A, D]; the source images to use [M, D], sorted by
    class; and their labels [M].
    """
    class_count, generator = len(problem.classes), torch.Generator().manual_seed(seed)
    cosine = (
        compute_duplicate_cosine(problem.source, problem.labels, class_count) if merge else torch.tensor(COPY_COSINE)
    )
    quota = min(max(MIN_CLASS_QUOTA, SOURCE_BUDGET // class_count), MAX_SOURCE_IMAGES // class_count)
    samples = (_sample_rows(problem.source[problem.labels == label], quota, generator) for label in range(class_count))
    by_class = [drop_duplicates(images, cosine) for images in samples]
    labels = torch.arange(class_count).repeat_interleave(torch.tensor([len(images) for images in by_class]))
    images = drop_duplicates(_sample_rows(problem.target, MAX_ANCHORS, generator), cosine)
    return get_initial_state() | {"images": images, "duplicate_cosine": cosine}, torch.cat(by_class), labels


def match_anchors(state: State, images: Tensor) -> tuple[Tensor, Tensor]:
    """Replace each near-duplicate of an anchor by that anchor, so that it is not its own neighbour.

    Returns the images [N, D], and each one's row among the anchors [N], or -1 for a new image.
    """
    cosines, rows = (images @ state["images"].T).max(1)
    is_anchor = cosines > state["duplicate_cosine"]
    return torch.where(is_anchor[:, None], state["images"][rows], images), torch.where(is_anchor, rows, -1)
