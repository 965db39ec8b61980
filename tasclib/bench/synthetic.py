"""Synthetic embeddings that resemble CLIP's: classes around real noun embeddings, in several domains."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_BATCH_SIZE = 8192


def generate_image_embeddings(class_embeddings: Tensor, labels: Tensor, domain_seed: int) -> Tensor:
    """Generate unit vectors [N, D] for `labels` [N], each at a cosine near 0.3 to its `class_embeddings` row.

    All share one direction, as real images do. Each domain adds a direction, and an offset for each class.
    """
    class_count, width = class_embeddings.shape
    shared_rng, domain_rng = torch.Generator().manual_seed(0), torch.Generator().manual_seed(domain_seed)
    mean = F.normalize(class_embeddings.mean(0), dim=0)

    def draw_directions(count: int, rng: torch.Generator) -> Tensor:
        vectors = torch.randn(count, width, generator=rng)
        return F.normalize(vectors - (vectors @ mean)[:, None] * mean)

    centres = 0.3 * class_embeddings + 0.6 * draw_directions(1, shared_rng)
    centres += 0.3 * draw_directions(class_count, shared_rng)
    centres += 0.2 * draw_directions(1, domain_rng) + 0.25 * draw_directions(class_count, domain_rng)
    batches = (centres[batch] + 0.6 * draw_directions(len(batch), domain_rng) for batch in labels.split(_BATCH_SIZE))
    return torch.cat([F.normalize(batch) for batch in batches])


def select_class_rows(bank: Tensor, count: int) -> Sequence[int]:
    """Select `count` evenly spaced rows of the noun bank, to serve as classes."""
    return range(0, len(bank), len(bank) // count)[:count]
