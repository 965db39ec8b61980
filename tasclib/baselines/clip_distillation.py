"""CLIP distillation (Deng and Jia, 2023): a head learns calibrated zero-shot predictions on the target."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.baselines.layers import TAU, CosineHead, Heads, predict_by_entropy
from tasclib.config import Config
from tasclib.errors import InputError
from tasclib.methods.model import Model
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch
from tasclib.utils import runtime

BIN_COUNT = 15
MIN_INLIER_CLASSES = 2  # treated as known in calibration; at least one other class is treated as unknown
MIN_CLASSES = MIN_INLIER_CLASSES + 1
predict = predict_by_entropy


def compute_calibration_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the calibration loss from the `logits` [N, M] of the first M classes.

    It is the cross-entropy and calibration error on those classes' images, plus the confidence above chance on the
    other classes' images.
    """
    is_inlier, (confidence, predicted) = labels < logits.shape[1], logits.softmax(1).max(1)
    gap = (confidence - (predicted == labels).float())[is_inlier]
    bins = (confidence.detach()[is_inlier] * BIN_COUNT).ceil().long() - 1
    error = gap.new_zeros(BIN_COUNT).index_add(0, bins.clamp(0, BIN_COUNT - 1), gap).abs().sum() / len(gap)
    return (
        F.cross_entropy(logits[is_inlier], labels[is_inlier])
        + error
        + (confidence[~is_inlier] - 1 / logits.shape[1]).mean()
    )


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit the temperature to the source's zero-shot `logits` [N, K]."""
    if logits.shape[1] < MIN_CLASSES:
        raise InputError(
            f"clip_distillation needs at least {MIN_CLASSES} source classes to calibrate, not {logits.shape[1]}"
        )
    inlier_logits = logits[:, : max(MIN_INLIER_CLASSES, (logits.shape[1] - 1) // 2)]
    for start in (1.0, *torch.rand(20).tolist()):
        if (temperature := _optimize_temperature(inlier_logits, labels, start)) > 0:
            return temperature
    raise FloatingPointError("clip_distillation found no positive temperature")


def _optimize_temperature(logits: Tensor, labels: Tensor, start: float) -> float:
    temperature = torch.tensor(start, requires_grad=True)
    optimiser = torch.optim.LBFGS([temperature], lr=0.01, max_iter=400)

    def closure() -> Tensor:
        optimiser.zero_grad()
        (loss := compute_calibration_loss(logits / temperature, labels)).backward()
        return loss.detach()

    with runtime.limit_to_one_thread():
        optimiser.step(closure)
    return temperature.item()


class Student(Heads):
    """A cosine head that starts at the class names [K, D] and learns the teacher's predictions [N, K]."""

    head_lr = None

    def __init__(self, class_embeddings: Tensor, teacher: Tensor) -> None:
        super().__init__()
        self.head, self.teacher = CosineHead(*class_embeddings.shape), teacher
        self.head.weight.data.copy_(class_embeddings)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"distillation": F.cross_entropy(self.head(batch.target), self.teacher[batch.target_ids])}


def fit(problem: Problem, config: Config) -> Model:
    """Calibrate the teacher on the source, then train the student on the target."""
    class_embeddings = problem.vocabulary.embed(problem.classes)
    temperature = fit_temperature(problem.source @ class_embeddings.T / TAU, problem.labels)
    objective = Student(class_embeddings, (problem.target @ class_embeddings.T / TAU / temperature).softmax(1))
    refined = refine(problem, config, objective)
    return Model(objective.get_state(), refined, info={"temperature": round(temperature, 4)})
