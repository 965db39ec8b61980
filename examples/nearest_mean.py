"""A method of your own: the nearest source class mean, rejecting the images that are far from all."""

import torch.nn.functional as F
from torch import Tensor

from tasclib import Config
from tasclib.embeddings.means import class_means
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem


def fit(problem: Problem, config: Config) -> Model:
    means = F.normalize(class_means(problem.source, problem.labels, len(problem.classes)))
    best = (problem.target @ means.T).amax(1)
    return Model({"means": means, "limit": best.median()})


def predict(state: State, features: Tensor) -> Prediction:
    best, closed = (features @ state["means"].T).max(1)
    return Prediction(closed, score=best, rejected=best < state["limit"])
