"""Cluster the rejected images, and name each cluster with a noun or a number."""

from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from tasclib.embeddings.means import class_means
from tasclib.methods.model import State
from tasclib.methods.tasc_plus import prototypes
from tasclib.problem import Problem

LINKAGE_COSINE = 0.4  # groups merge while their mean cosine is above this
MIN_SHARE, MIN_CLUSTER_SIZE_CAP = 0.3, 10  # a concept has this share of the typical class's images, or this many
SHORTLIST_SIZE, SHORTLIST_TEMPERATURE = 40, 0.01
MIN_WIN_RATE = 0.55  # the share of a group's images on which its noun must beat the source's words
MIN_CONTRAST = 3.75  # by which the noun must suit the group better than the source, as a z-score among nouns
_NOUN_SAMPLE_STRIDE = 20  # in the sample that the z-score is taken from


class Concepts(NamedTuple):
    """The named clusters of the rejected anchors."""

    state: dict[str, Tensor]  # each group's centre, and its concept's index among the classes and `names`
    names: list[str]  # the last one may be that of the small clusters
    discovered: list[str]  # without that of the small clusters


def cluster_points(points: Tensor) -> Tensor:
    """Cluster unit vectors [N, D] by average linkage. The labels [N] count from 0, with the largest cluster first."""
    if len(points) < 2:
        return torch.zeros(len(points), dtype=torch.long)
    distances = squareform((1 - points @ points.T).clamp_min_(0).numpy(), checks=False)
    clusters = torch.from_numpy(fcluster(linkage(distances, "average"), 1 - LINKAGE_COSINE, "distance")).long() - 1
    return clusters.bincount().argsort(descending=True, stable=True).argsort()[clusters]


def select_large_clusters(cluster_sizes: Tensor, class_sizes: Tensor) -> Tensor:
    """Return a mask of the clusters that are large relative to the other clusters and the accepted classes."""
    sizes = torch.cat([cluster_sizes, class_sizes])
    typical_size = sizes.repeat_interleave(sizes).median()
    return cluster_sizes >= min(MIN_SHARE * float(typical_size), MIN_CLUSTER_SIZE_CAP)


def select_nouns(means: Tensor, bank: Tensor, excluded_rows: list[int], consensus: bool = True) -> Tensor:
    """Select for each mean image [G, D] the row of `bank` that is nearest the centroid of its best nouns.

    The single best match is often an odd compound ("wool stapler"), and the centroid is usually the common word.
    """
    cosines = F.normalize(means) @ bank.T
    cosines[:, excluded_rows] = -torch.inf
    best, rows = cosines.topk(min(SHORTLIST_SIZE if consensus else 1, len(bank) - len(excluded_rows)))
    centroid = (best / SHORTLIST_TEMPERATURE).softmax(1)[:, None] @ bank[rows]
    return rows.gather(1, (bank[rows] @ centroid.mT).argmax(1))[:, 0]


def noun_fits_cluster(noun: Tensor, images: Tensor, source_mean: Tensor, competitors: Tensor, bank: Tensor) -> bool:
    """Test whether `noun` [D] separates a cluster's `images` [N, D] from the source, and beats `competitors` [R, D]."""
    wins = images @ noun > (images @ competitors.T).amax(1)
    difference = images.mean(0) - source_mean
    spread, mean = torch.std_mean(bank[::_NOUN_SAMPLE_STRIDE] @ difference)
    contrast = (noun @ difference - mean) / spread
    return bool(wins.float().mean() >= MIN_WIN_RATE and contrast >= MIN_CONTRAST)


def _name_clusters(state: State, problem: Problem, members: list[Tensor], consensus: bool) -> list[str | None]:
    """Return each cluster's noun, or None if it does not fit. A word from a custom vocabulary is not tested."""
    if not members or not problem.has_text_encoder:
        return [None] * len(members)
    vocabulary, means = problem.vocabulary, torch.stack([images.mean(0) for images in members])
    class_names = {name.lower() for name in problem.classes}
    excluded_rows = [row for row, noun in enumerate(vocabulary.nouns) if noun.lower() in class_names]
    rows = select_nouns(means, vocabulary.bank, excluded_rows, consensus).tolist()
    if vocabulary.with_wordnet() is not vocabulary:
        return [vocabulary.nouns[row] for row in rows]

    bank, source_means = vocabulary.bank, class_means(problem.source, problem.labels, len(problem.classes))
    competitors = torch.cat([state["names"], bank[select_nouns(source_means, bank, [])]])
    return [
        vocabulary.nouns[row] if noun_fits_cluster(bank[row], images, source_means.mean(0), competitors, bank) else None
        for row, images in zip(rows, members)
    ]


def fit_concepts(
    state: State, problem: Problem, smoothed: Tensor, rejected: Tensor, consensus: bool = True
) -> Concepts:
    """Cluster and name the anchors in the mask `rejected` [A], given their `smoothed` embeddings [A, D].

    Clusters with the same noun are one concept. A cluster that no noun fits is "new 1", "new 2" and so on, and all
    the small clusters share the last number.
    """
    points, images = prototypes.project_images(state, smoothed[rejected]), state["images"][rejected]
    clusters = cluster_points(points)
    sizes = clusters.bincount()
    large_count = int(select_large_clusters(sizes, state["anchor_classes"][~rejected].bincount()).sum())
    nouns = _name_clusters(state, problem, [images[clusters == number] for number in range(large_count)], consensus)

    class_names = {name.lower() for name in problem.classes}
    numbered_names = (name for number in count(1) if (name := f"new {number}") not in class_names)
    large_names = [noun or next(numbered_names) for noun in nouns]
    cluster_names = large_names + [next(numbered_names)] * (len(sizes) - large_count)
    names = list(dict.fromkeys(cluster_names))
    indices = torch.tensor([len(problem.classes) + names.index(name) for name in cluster_names], dtype=torch.long)
    centres = F.normalize(class_means(points, clusters, len(sizes)))
    return Concepts({"groups": centres, "group_concepts": indices}, names, list(dict.fromkeys(large_names)))


def assign_concepts(state: State, smoothed: Tensor) -> Tensor:
    """Return the concept [N] of each image's nearest cluster, or -1 if the fit rejected nothing."""
    if not len(state["groups"]):
        return torch.full((len(smoothed),), -1)
    return state["group_concepts"][(prototypes.project_images(state, smoothed) @ state["groups"].T).argmax(1)]
