"""A logistic probe that rejects by the distance to the nearest source image.

The distance follows Sun, Ming, Zhu and Li (2022). Its threshold is set on the source alone.
"""

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem
from tasclib.utils import runtime

_MAX_ITERATIONS = 1_000
_BATCH_SIZE = 1_024
_MAX_CALIBRATION_IMAGES = 10_000  # source images that the threshold is set on
_COPY_COSINE = 1 - 1e-5


def compute_nearest_cosines(source: Tensor, rows: Tensor) -> Tensor:
    """Compute for these `rows` of unit vectors `source` [N, D] the cosine to the nearest one that is not a copy."""
    best = []
    for batch in rows.split(_BATCH_SIZE):
        cosines = source[batch] @ source.T
        best.append(cosines.masked_fill_(cosines > _COPY_COSINE, -1).amax(1))
    return torch.cat(best)


def fit(problem: Problem, config: Config) -> Model:
    """Train the probe, and find the cosine that `source_recall` of the source's images reach among the others."""
    with runtime.limit_to_one_thread():
        probe = LogisticRegression(alpha=1 / config.inverse_penalty, max_iter=_MAX_ITERATIONS)
        probe.fit(problem.source.numpy(), problem.labels.numpy())
    weight, bias = torch.tensor(probe.coef_).float(), torch.tensor(probe.intercept_).float()
    if len(weight) == 1:  # with two classes, scikit-learn keeps the second one's logit alone
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    calibration_rows = torch.randperm(len(problem.source))[:_MAX_CALIBRATION_IMAGES]
    threshold = compute_nearest_cosines(problem.source, calibration_rows).quantile(1 - config.source_recall)
    return Model({"weight": weight, "bias": bias, "source": problem.source, "threshold": threshold})


def predict(state: State, features: Tensor) -> Prediction:
    """Classify unit `features` [N, D]. The score is the cosine to the nearest source image."""
    logits = F.linear(features, state["weight"], state["bias"])
    nearest = torch.stack([(features @ batch.T).amax(1) for batch in state["source"].split(_BATCH_SIZE)]).amax(0)
    return Prediction(logits.argmax(1), nearest, nearest < state["threshold"], logits=logits)
