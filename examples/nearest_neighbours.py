"""A method with parameters of its own, which can be swept: `tasc sweep tasc -p method FILE -p neighbours [1,5]`."""

import torch
from torch import Tensor

from tasclib import Config, Parameters, between
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem


class Settings(Parameters):
    neighbours: int = between(3, 1)
    rejected_share: float = between(0.3, 0, 1)


def fit(problem: Problem, config: Config) -> Model:
    count = min(config.neighbours, len(problem.source))
    scores = (problem.target @ problem.source.T).topk(count).values.mean(1)
    state = {"source": problem.source, "labels": problem.labels, "neighbours": torch.tensor(count)}
    return Model(state | {"threshold": scores.quantile(config.rejected_share)})


def predict(state: State, features: Tensor) -> Prediction:
    cosines, rows = (features @ state["source"].T).topk(int(state["neighbours"]))
    scores = cosines.mean(1)
    return Prediction(state["labels"][rows].mode(1).values, scores, scores < state["threshold"])
