"""`TASC`: the methods on a user's own images, in scikit-learn's style."""

from tasclib.app.estimator.tasc import TASC

__all__ = ["TASC"]
