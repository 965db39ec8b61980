"""TASC with one more loss term: cross-entropy on the target images that are confidently assigned to a centre."""

import torch.nn.functional as F
from torch import Tensor

from tasclib import Config, between
from tasclib.methods import tasc
from tasclib.methods.model import Model
from tasclib.methods.tasc.loss import TascLoss
from tasclib.problem import Problem
from tasclib.refinement.objective import Batch
from tasclib.settings.methods import TascParameters


class Settings(TascParameters):
    min_confidence: float = between(0.9, 0, 1)


def fit(problem: Problem, config: Config) -> Model:
    class ConfidenceLoss(TascLoss):
        def forward(self, batch: Batch) -> dict[str, Tensor]:
            assert batch.texts is not None
            logits = batch.target @ batch.texts[self.centre_indices].T / config.tau  # [B, K]
            confidence, labels = logits.softmax(1).max(1)
            losses = F.cross_entropy(logits, labels, reduction="none") * (confidence > config.min_confidence)
            return super().forward(batch) | {"pseudo-labels": losses.sum() / config.batch_size}

    return tasc.fit(problem, config, loss=ConfidenceLoss)


predict = tasc.predict
