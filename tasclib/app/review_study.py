"""Measure how much corrections improve a model.

The corrections are simulated from the labels of one half of the target. The other half is never offered for review,
and is scored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tasclib.app.feedback.log import Correction, FeedbackLog
from tasclib.app.feedback.outputs import CachedPredictions, compute_embedding_keys
from tasclib.app.feedback.state import FeedbackState
from tasclib.app.feedback.update import compute_kernel_length
from tasclib.config import Config
from tasclib.data.benchmarks import SAMPLES, SCENARIOS
from tasclib.experiments.identity import resolve_config
from tasclib.experiments.task import load_task
from tasclib.methods.model import fit
from tasclib.scores import metrics

LABELS_PER_ROUND, ROUND_COUNT, SEED_COUNT = 10, 5, 5
NEW_CLASS_EXAMPLE_COUNT, CLASS_ORDER = 3, 1
STRATEGIES = ("chosen", "random")  # these are stored in the study's rows


@dataclass(frozen=True, repr=False)
class Simulation:
    """One fitted task, whose classes are their own indices."""

    initial_state: FeedbackState
    target: CachedPredictions
    truth: np.ndarray  # [N], indices of the source classes, then of the unknown ones
    class_count: int

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Fit the method on the whole target, without its labels."""
        config = resolve_config(config)
        task = load_task(config)
        state, features, class_count = fit(task.problem, config).state, task.problem.target, len(task.problem.classes)
        keys = compute_embedding_keys(features.numpy())
        target = CachedPredictions.from_features(config.method, state, features, keys, supports_feedback=True)
        length = compute_kernel_length(target)
        initial_state = FeedbackState(list(range(class_count)), float(state["threshold"]), length, FeedbackLog())
        return cls(initial_state, target, task.truth, class_count)

    def simulate_review(self, strategy: str, seed: int) -> Iterator[tuple[int, float]]:
        """Yield the number of corrections, and the blind score on the half that is never offered."""
        order = torch.randperm(len(self.truth), generator=torch.Generator().manual_seed(seed))
        offered, scored = order.tensor_split(2)
        state = self.initial_state
        yield 0, self._compute_blind_score(state, scored)
        for start in range(0, ROUND_COUNT * LABELS_PER_ROUND, LABELS_PER_ROUND):
            if strategy == "chosen":
                indices = offered[state.select_for_review(self.target[offered], LABELS_PER_ROUND)].tolist()
            else:
                indices = offered[start : start + LABELS_PER_ROUND].tolist()
            labels = [int(label) if label < self.class_count else None for label in self.truth[indices]]
            state = self._add_corrections(state, indices, labels)
            yield start + LABELS_PER_ROUND, self._compute_blind_score(state, scored)

    def simulate_new_class(self, seed: int) -> tuple[float, float]:
        """Label a few random images of a random unknown class.

        Returns the new class's recall on its other images, and its precision, in percent.
        """
        rng = np.random.default_rng(seed)
        label = rng.choice(np.unique(self.truth[self.truth >= self.class_count]))
        indices = rng.choice(np.flatnonzero(self.truth == label), NEW_CLASS_EXAMPLE_COUNT, replace=False).tolist()
        predictions = self._add_corrections(self.initial_state, indices, ["new"] * len(indices)).predict(self.target)
        is_predicted = ((predictions.closed == self.class_count) & ~predictions.rejected).numpy()
        is_member = self.truth == label
        is_other_member = is_member & ~np.isin(np.arange(len(is_member)), indices)
        return 100 * is_predicted[is_other_member].mean(), 100 * is_member[is_predicted].mean()

    def _add_corrections(self, state: FeedbackState, indices: list[int], labels: list[Any]) -> FeedbackState:
        images = self.target[indices]
        step = Correction(keys=images.content_keys, labels=labels, names=indices)
        return replace(state, log=state.log.append(step, images))

    def _compute_blind_score(self, state: FeedbackState, indices: Tensor) -> float:
        predictions = state.predict(self.target[indices])
        closed, rejected = predictions.closed.numpy(), predictions.rejected.numpy()
        return metrics.compute_blind_score(self.truth[indices], self.class_count, closed, rejected)


def measure_review(dataset: str, model: str) -> pd.DataFrame:
    """Return a row for each task of the sample `dataset`, seed, `measure` and number of corrections."""
    rows: list[dict[str, Any]] = []
    for (source, target), scenario in product(SAMPLES[dataset].get_tasks(), SCENARIOS):
        task = {"dataset": dataset, "scenario": scenario, "source": source, "target": target}
        config = Config(method="tasc_plus", model=model, class_order=CLASS_ORDER, **task)
        simulation = Simulation.from_config(config)
        for seed in range(SEED_COUNT):
            points = [(name, *point) for name in STRATEGIES for point in simulation.simulate_review(name, seed)]
            if (simulation.truth >= simulation.class_count).any():
                recall, precision = simulation.simulate_new_class(seed)
                points += [
                    ("following", NEW_CLASS_EXAMPLE_COUNT, recall),
                    ("right", NEW_CLASS_EXAMPLE_COUNT, precision),
                ]
            identity = task | {"encoder": config.encoder.title, "seed": seed}
            rows += [identity | dict(zip(("measure", "answers", "percent"), point)) for point in points]
    return pd.DataFrame(rows)
