"""Recognise, by their contents, the data sets whose labels trained TASC+'s weights."""

from collections.abc import Collection, Iterable
from functools import cache

import numpy as np

from tasclib.data import shipped
from tasclib.data.near_duplicates import find_near_duplicates

MIN_OVERLAP_FRACTION, MIN_OVERLAP_COUNT = 0.05, 20  # a set is recognised if its overlap reaches either
_SAMPLE_SIZE = 128  # embeddings that are compared with each set


def find_training_sets(
    names: Iterable[str], digests: Collection[str], embeddings: np.ndarray | None = None
) -> list[str]:
    """Return the training sets that some images come from, in descending order of overlap.

    Parameters
    ----------
    names
        The shipped sets to search, usually `PLUS_TRAINING_SETS`.
    digests
        `compute_file_digest` of each image. They identify unmodified files, whatever the encoder.
    embeddings
        The images' unit embeddings [N, D], only if the encoder's weights are `shipped.WEIGHTS`.
    """
    distinct_digests = set(digests)
    overlaps = {name: float(len(distinct_digests & _load_digests(name))) for name in names}
    image_count = len(distinct_digests) if embeddings is None else len(embeddings)
    if embeddings is not None and len(embeddings):
        sample = embeddings[np.linspace(0, image_count - 1, min(_SAMPLE_SIZE, image_count)).astype(int)]
        for name, overlap in overlaps.items():
            match_count = find_near_duplicates(sample, _load_embeddings(name)).sum()
            if match_count > 1:  # a single match in the sample is too weak to extrapolate from
                overlaps[name] = max(overlap, image_count * match_count / len(sample))
    min_overlap = max(1, min(MIN_OVERLAP_COUNT, MIN_OVERLAP_FRACTION * image_count))
    return sorted((name for name in overlaps if overlaps[name] >= min_overlap), key=lambda name: -overlaps[name])


@cache
def _load_digests(name: str) -> frozenset[str]:
    return frozenset(digest for domain in shipped.load_catalogue(name).domains.values() for digest in domain.digests)


@cache
def _load_embeddings(name: str) -> np.ndarray:
    return np.concatenate([shipped.load_vectors(name, domain) for domain in shipped.load_catalogue(name).domains])
