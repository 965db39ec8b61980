"""Source-Only: a cosine head trained on the source, rejecting by entropy (as in uniood)."""

import torch.nn.functional as F
from torch import Tensor

from tasclib.baselines.layers import CosineHead, Heads, predict_by_entropy
from tasclib.config import Config
from tasclib.methods.model import Model
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch

predict = predict_by_entropy


class SourceOnly(Heads):
    """Cross-entropy on the source."""

    uses_target = False

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.head = CosineHead(class_count, width)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"source": F.cross_entropy(self.head(batch.source), batch.labels)}


def fit(problem: Problem, config: Config) -> Model:
    """Train the head and the adapter on the source."""
    objective = SourceOnly(len(problem.classes), problem.source.shape[1])
    refined = refine(problem, config, objective)
    return Model(objective.get_state(), refined)
