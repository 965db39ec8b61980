"""Write a fitted model's predictions, report and review table."""

from pathlib import Path
from typing import Any

import pandas as pd

from tasclib.app.estimator import TASC
from tasclib.app.inputs.corrections import KEY_COLUMN
from tasclib.app.outputs.files import write_table
from tasclib.app.outputs.html_report import render_report
from tasclib.utils.storage import write_text


def write_predictions(model: TASC, images: Any, directory: Path) -> pd.DataFrame:
    """Write `predictions.csv` and `report.html` for `images` to `directory`, and return the predictions."""
    predictions, doubt = model.predict_with_doubt(images)
    write_table(predictions, directory / "predictions.csv")
    write_text(directory / "report.html", render_report(model, predictions, doubt))
    return predictions


def write_review(model: TASC, max_count: int, path: Path) -> int:
    """Write the images that `model.to_review(max_count)` selects, with an empty label column. Return their number."""
    selected = model.to_review(max_count)
    table = selected.assign(label="", predicted=selected.label)
    write_table(table[["path", "label", "predicted", "runner_up", KEY_COLUMN]], path)
    return len(table)
