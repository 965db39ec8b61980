"""DANCE (Saito et al., 2020): neighbourhood clustering and entropy separation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.baselines.layers import TAU, CosineHead, Heads, predict_by_entropy
from tasclib.config import Config
from tasclib.methods.model import Model
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch, compute_entropy

WEIGHT, MARGIN = 0.05, 0.5
predict = predict_by_entropy


def compute_neighbourhood_loss(logits: Tensor, features: Tensor, ids: Tensor, memory: Tensor) -> Tensor:
    """Compute the entropy over the classes [B, K], `memory` [N, D] and the batch, masking each image from itself."""
    memory_logits = (features / TAU @ memory.T).index_fill_(1, ids, -1 / TAU)
    batch_logits = (features / TAU @ features.T).fill_diagonal_(-1 / TAU)
    return compute_entropy(torch.cat([logits, memory_logits, batch_logits], dim=1)).mean()


def compute_separation_loss(logits: Tensor) -> Tensor:
    """Compute the loss that pushes entropies away from ln(K) / 2, once they are MARGIN from it."""
    return -(compute_entropy(logits) - math.log(logits.shape[1]) / 2).abs().clamp_min(MARGIN).mean()


class Dance(Heads):
    """A cosine head, with a memory of every target image's latest features."""

    memory: Tensor

    def __init__(self, class_count: int, target: Tensor) -> None:
        super().__init__()
        self.head = CosineHead(class_count, target.shape[1])
        self.register_buffer("memory", torch.zeros_like(target))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.head(batch.target)
        return {
            "source": F.cross_entropy(self.head(batch.source), batch.labels),
            "neighbourhood": WEIGHT * compute_neighbourhood_loss(logits, batch.target, batch.target_ids, self.memory),
            "separation": WEIGHT * compute_separation_loss(logits),
        }

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        self.memory[batch.target_ids] = batch.target


def fit(problem: Problem, config: Config) -> Model:
    """Train the head and the adapter on both domains."""
    objective = Dance(len(problem.classes), problem.target)
    refined = refine(problem, config, objective)
    return Model(objective.get_state(), refined)
