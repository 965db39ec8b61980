"""Convert a model's predictions to the tables that users read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tasclib.app.feedback.labels import get_unknown_label
from tasclib.app.feedback.state import FinalPredictions
from tasclib.app.inputs.corrections import KEY_COLUMN
from tasclib.utils.templating import render_template

STATUSES = ("shared", "absent", "new")
NO_NAME = "(no name)"
COLUMNS = ("path", "label", "concept", "score", "rejected", "error", "likeliest", "runner_up", KEY_COLUMN, "doubt")
_UNREADABLE_VALUES = {"score": np.nan, "rejected": False, "doubt": np.nan}  # the other columns are empty


def make_prediction_columns(
    predictions: FinalPredictions, classes: Sequence[Any], concepts: Sequence[str], class_words: Sequence[str] | None
) -> dict[str, list[Any]]:
    """Return the columns that depend on `predictions`. `class_words`, if given, are the concepts of accepted images."""
    closed, rejected = predictions.closed.tolist(), predictions.rejected.tolist()
    unknown_label = get_unknown_label(classes)
    names = [concepts[index] if index >= 0 else "" for index in predictions.concept.tolist()]
    if class_words:
        names = [
            name if is_rejected else class_words[index] for name, is_rejected, index in zip(names, rejected, closed)
        ]
    return {
        "label": [unknown_label if is_rejected else classes[index] for index, is_rejected in zip(closed, rejected)],
        "concept": names,
        "score": predictions.score.tolist(),
        "rejected": rejected,
        "likeliest": [classes[index] for index in closed],
        "runner_up": [classes[index] if index >= 0 else "" for index in predictions.runner_up.tolist()],
        "doubt": predictions.doubt.tolist(),
    }


def make_prediction_table(
    names: Sequence[Any], errors: Mapping[int, str], columns: Mapping[str, list[Any]]
) -> pd.DataFrame:
    """Return a row for each of `names`. `columns` hold a value for each index that is not in `errors`."""
    indices = range(len(names))
    table: dict[str, list[Any]] = {"path": list(names), "error": [errors.get(index, "") for index in indices]}
    for column in set(COLUMNS) - table.keys():
        values, default = iter(columns.get(column, ())), _UNREADABLE_VALUES.get(column, "")
        table[column] = [default if index in errors else next(values) for index in indices]
    return pd.DataFrame(table, columns=list(COLUMNS))


def make_summary_rows(
    predictions: FinalPredictions, classes: Sequence[Any], concepts: Sequence[str]
) -> list[list[Any]]:
    """Return [name, status, image count] for each class and new concept. A class is absent if no image has it."""
    counts = predictions.closed[~predictions.rejected].bincount(minlength=len(classes)).tolist()
    rows = [[label, "shared" if count else "absent", count] for label, count in zip(classes, counts)]
    names = [concepts[index] if index >= 0 else NO_NAME for index in predictions.concept[predictions.rejected].tolist()]
    rows += [[name, "new", int(count)] for name, count in pd.Series(names).value_counts().items()]
    return sorted(rows, key=lambda row: (STATUSES.index(row[1]), -row[2]))


def render_summary(summary: pd.DataFrame, unreadable_count: int, notices: Sequence[str]) -> str:
    """Return the HTML that Jupyter displays for a fitted model."""
    groups = {status: summary[summary.status == status].to_dict("records") for status in STATUSES}
    return render_template("summary.html", groups=groups, unreadable_count=unreadable_count, notices=notices)
