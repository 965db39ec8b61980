"""Select the images whose labels would be most informative."""

import torch
from torch import Tensor

from tasclib.app.feedback.outputs import CachedPredictions
from tasclib.app.feedback.update import compute_kernel

MAX_CANDIDATES = 1_500  # the images of highest doubt
NOISE_VARIANCE = 0.25  # of a label, as a fraction of the prior variance


def select_images(
    images: CachedPredictions, doubt: Tensor, is_corrected: Tensor, kernel_length: float, count: int
) -> list[int]:
    """Return the indices of `count` uncorrected images, the most informative first.

    `doubt` [N] is each prediction's probability of error. A label's utility is the doubt that it would remove: its
    image's own, times that of the images which covary with it. Each selected image then counts as labelled, so that
    the next one is dissimilar to it.
    """
    order = doubt.masked_fill(is_corrected, -1).argsort(descending=True, stable=True)[: int((~is_corrected).sum())]
    candidates, remainder = order[:MAX_CANDIDATES], order[MAX_CANDIDATES:]
    covariance = compute_kernel(images[candidates], images[candidates], kernel_length).float()
    if not len(covariance):
        return []
    covariance /= covariance.diagonal().max()
    doubt = doubt[candidates].float()
    is_selected = torch.zeros(len(candidates), dtype=torch.bool)
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        variance = covariance.diagonal() + NOISE_VARIANCE
        utility = doubt * (covariance.square() @ doubt) / variance
        best = int(utility.masked_fill(is_selected, -1).argmax())
        selected.append(int(candidates[best]))
        is_selected[best] = True
        column = covariance[best].clone()
        covariance.addr_(column, column, alpha=-1 / float(variance[best]))
    return selected + remainder[: count - len(selected)].tolist()
