"""TASC with one stage replaced: the score is the lead of the best class name over the second best."""

from functools import partial

from torch import Tensor

from tasclib.methods import tasc
from tasclib.settings.methods import TascParameters


class Settings(TascParameters):
    """TASC's parameters. Further ones can be declared here."""


def compute_margin(state: tasc.TascState, features: Tensor) -> Tensor:
    best, second = (features @ state["classes"].T).topk(2).values.T
    return best - second


# `tasc.fit` also takes `threshold=`, a function of the target's scores and the expected share of known images.
fit = partial(tasc.fit, score=compute_margin)
predict = partial(tasc.predict, score=compute_margin)
