"""Predictions against the true labels, class by class. Only evaluation sees those labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from tasclib.scores import metrics

REJECTED = "(rejected)"


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The predictions for some labelled images, with their metrics.

    Attributes
    ----------
    images : a row for each image, with `path`, `truth`, `is_known`, `likeliest`, `rejected`, `score`, `answer`
        and `is_right`.
    metrics : in percent, as in a run's record. `h_score` and `auroc` need both known and unknown images.
    """

    images: pd.DataFrame
    metrics: dict[str, float]

    @classmethod
    def from_predictions(
        cls,
        names: Sequence[Any],
        class_count: int,
        truth: np.ndarray,
        predictions: tuple[np.ndarray, np.ndarray, np.ndarray],
        paths: Sequence[Any] | None,
    ) -> Self:
        """Evaluate `predictions`, which are the arrays closed, rejected and score, each [N].

        `truth` [N] indexes `names`, whose first `class_count` entries are the known classes.
        """
        closed, rejected, score = predictions
        labels, is_known = np.array(names, dtype=object), truth < class_count
        images = {
            "path": paths,
            "truth": labels[truth],
            "is_known": is_known,
            "likeliest": labels[closed],
            "rejected": rejected,
            "score": score,
            "answer": np.where(rejected, REJECTED, labels[closed]),
            "is_right": np.where(is_known, ~rejected & (closed == truth), rejected),
        }
        return cls(pd.DataFrame(images), metrics.compute_metrics(truth, class_count, closed, rejected, score))

    @property
    def threshold(self) -> float | None:
        """The midpoint between the rejected scores and the accepted ones, if there are both."""
        images = self.images
        max_rejected, min_accepted = images.score[images.rejected].max(), images.score[~images.rejected].min()
        return float(max_rejected + min_accepted) / 2 if max_rejected <= min_accepted else None

    def by_class(self) -> pd.DataFrame:
        """Return each true class's percent of correct, wrongly rejected and misclassified images, the worst first."""
        images = self.images.assign(
            right=self.images.is_right,
            wrongly_rejected=self.images.is_known & self.images.rejected,
            wrong_class=~self.images.is_right & ~self.images.rejected,
        )
        groups = images.groupby(["truth", "is_known"], sort=False)
        table = (100 * groups[["right", "wrongly_rejected", "wrong_class"]].mean()).assign(images=groups.size())
        return table.sort_values("right", kind="stable").reset_index()

    def confusions(self, most: int = 10) -> pd.DataFrame:
        """Return the `most` commonest wrong predictions for images of known classes."""
        return self._count_errors(self.images.is_known, most)

    def accepted_unknowns(self, most: int = 10) -> pd.DataFrame:
        """Return the `most` commonest pairs of an unknown class and the class that it was accepted as."""
        return self._count_errors(~self.images.is_known, most)

    def _count_errors(self, mask: pd.Series, max_rows: int) -> pd.DataFrame:
        errors = self.images[mask & ~self.images.is_right]
        table = errors.groupby(["truth", "answer"], sort=False).size().rename("images").reset_index()
        sizes = table.truth.map(self.images.truth.value_counts())
        table["percent of the class"] = (100 * table.images / sizes).round().astype(int)
        return table.sort_values("images", ascending=False, kind="stable", ignore_index=True).head(max_rows)

    def __repr__(self) -> str:
        metric_names = ("blind_score", "h_score", "auroc", "known_accuracy", "unknown_accuracy")
        parts = [", ".join(f"{name} {self.metrics[name]:.1f}" for name in metric_names if name in self.metrics)]
        tables = self.by_class().round(1), self.confusions(), self.accepted_unknowns()
        return "\n\n".join(parts + [table.to_string(index=False) for table in tables if len(table)])
