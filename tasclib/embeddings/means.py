"""Means of labelled vectors."""

from torch import Tensor


def class_means(vectors: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Average `vectors` [N, D] by `labels` [N] into [class_count, D]. An empty class gets a row of zeros."""
    sums = vectors.new_zeros(class_count, vectors.shape[1]).index_add_(0, labels, vectors)
    return sums / labels.bincount(minlength=class_count).clamp_min(1)[:, None]
