"""OVANet (Saito and Saenko, 2021): a one-against-all classifier per class, with uniood's cosine heads."""

import torch.nn.functional as F
from torch import Tensor

from tasclib.baselines.layers import TAU, CosineHead, Heads
from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch

WEIGHT = 0.1


def compute_inlier_logits(pairs: Tensor) -> Tensor:
    """Convert `pairs` [N, 2K] to logits [N, K]. A softmax over a pair is the sigmoid of its difference."""
    positive, negative = pairs.chunk(2, dim=1)
    return positive - negative


def compute_one_vs_all_loss(inlier: Tensor, labels: Tensor) -> Tensor:
    """Compute the binary cross-entropy of `inlier` [N, K] at the true class and at the hardest negative class."""
    hardest = inlier.scatter(1, labels[:, None], -1e4).amax(1)
    return (F.softplus(-inlier.gather(1, labels[:, None])[:, 0]) + F.softplus(hardest)).mean() / 2


def compute_open_entropy(inlier: Tensor) -> Tensor:
    """Compute the mean binary entropy of `inlier` logits [N, K]."""
    return (F.softplus(inlier) - inlier.sigmoid() * inlier).mean()


class OvaNet(Heads):
    """A closed-set head, and a pair of open-set outputs for each class."""

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.closed, self.open = CosineHead(class_count, width), CosineHead(2 * class_count, width)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "source": F.cross_entropy(self.closed(batch.source), batch.labels),
            "one-vs-all": compute_one_vs_all_loss(compute_inlier_logits(self.open(batch.source)), batch.labels),
            "entropy": WEIGHT * compute_open_entropy(compute_inlier_logits(self.open(batch.target))),
        }


def fit(problem: Problem, config: Config) -> Model:
    """Train both heads and the adapter."""
    objective = OvaNet(len(problem.classes), problem.source.shape[1])
    refined = refine(problem, config, objective)
    return Model(objective.get_state(), refined)


def predict(state: State, features: Tensor) -> Prediction:
    """Classify unit `features` [N, D], and reject those that the likeliest class's one-vs-all classifier rejects."""
    logits = features @ state["closed.weight"].T
    closed = logits.argmax(1)
    inlier_probability = (
        compute_inlier_logits(features @ state["open.weight"].T / TAU).gather(1, closed[:, None])[:, 0].sigmoid()
    )
    return Prediction(closed, inlier_probability, inlier_probability < 0.5, logits=logits)
