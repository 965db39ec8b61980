"""Read corrections: a mapping, an edited predictions.csv, any table of paths and labels, or a Label Studio export."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tasclib.app.inputs import columns, lists, memory, readers
from tasclib.app.inputs.locate import decode_label_studio_path
from tasclib.app.inputs.text import read_lines
from tasclib.data.benchmarks import normalize_name
from tasclib.data.names import parse_number, unwrap_label
from tasclib.errors import InputError, format_truncated_list

KEY_COLUMN = "content_key"
DATAFRAME = "DataFrame"  # identifies a table of predictions that has no file
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@\t\r])")  # the apostrophe that our CSV files put before a formula


class LabelledRow(NamedTuple):
    """One image with a label."""

    name: Any  # a path, a content key, or a row index of embeddings
    label: Any
    key: str = ""  # the content key of the image that the user saw, if it was recorded
    is_edited: bool = True  # false for a row of predictions that still has the model's label


def read_corrections(corrections: Any, unknown_label: str, *reader_options: Any) -> tuple[list[LabelledRow], str]:
    """Return the rows that have a label, and the identity of the table if it holds predictions, else "".

    `corrections` is a mapping from image to label, a DataFrame, the path of a file, or else a dataset or a pair of
    images and labels, which `readers.read_labelled` reads with `reader_options`.
    """
    if memory.is_dataset(corrections) or (isinstance(corrections, tuple) and len(corrections) == 2):
        images, labels = readers.read_labelled(corrections, None, *reader_options)
        if isinstance(images, np.ndarray):
            raise InputError("correct takes embeddings by their row in the target: give {row: label}")
        return [LabelledRow(*pair) for pair in zip(images, labels)], ""
    if isinstance(corrections, pd.DataFrame):
        return _parse_table(corrections, unknown_label, DATAFRAME)
    if hasattr(corrections, "items"):
        return [LabelledRow(_parse_name(name), label) for name, label in corrections.items()], ""
    if not isinstance(corrections, str | os.PathLike):
        raise InputError(f"correct takes {{path: label}}, a table or a file, not {type(corrections).__name__}")
    file = Path(corrections).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}")
    if file.suffix.lower() == ".json":
        return _read_label_studio_export(file), ""
    content = lists.read_content(file)
    if isinstance(content, list):
        return [LabelledRow(entry.path, entry.label) for entry in lists.read_labelled(file)], ""
    return _parse_table(content, unknown_label, str(file.resolve()))


def _parse_table(table: pd.DataFrame, unknown_label: str, table_name: str) -> tuple[list[LabelledRow], str]:
    """Tell edits by each row's own `rejected` and `likeliest`, since the model may have changed since."""
    headings = {normalize_name(str(heading)): heading for heading in table}
    path_column = next((headings[name] for name in ("path", *columns.PATH_NAMES) if name in headings), None)
    label_column = next((headings[name] for name in columns.LABEL_NAMES if name in headings), None)
    if path_column is None or label_column is None:
        raise InputError(f"{table_name} needs the columns path and label. It has: {format_truncated_list(table, 12)}.")
    is_predictions = bool({"rejected", "likeliest", "score", "concept"} & headings.keys())
    if is_predictions and not {"rejected", "likeliest"} <= headings.keys():
        raise InputError(
            f"{table_name} looks like predictions, but lacks the columns rejected and likeliest, which distinguish "
            "your edits from the model's labels. Keep them, or keep only path and label of the rows that you checked."
        )
    rows = []
    for line, cells in zip(table.index, table.to_dict("records")):
        location = f"{table_name}, line {line}"
        label, is_edited = _clean_cell(unwrap_label(cells[label_column], location)), True
        if label == "":
            continue
        if is_predictions:
            is_rejected = _BOOLEANS.get(str(cells[headings["rejected"]]).lower())
            if is_rejected is None:
                raise InputError(f"{location}: rejected must stay True or False. Edit only the label.")
            predicted = unknown_label if is_rejected else _clean_cell(cells[headings["likeliest"]])
            is_edited = _get_cell_value(label) != _get_cell_value(predicted)
        key = str(_clean_cell(cells.get(headings.get(normalize_name(KEY_COLUMN)))))
        rows.append(LabelledRow(_parse_name(_clean_cell(cells[path_column])), label, key, is_edited))
    return rows, table_name if is_predictions else ""


def _clean_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return _FORMULA_ESCAPE.sub("", cell).strip()
    return "" if pd.isna(cell) else cell


def _get_cell_value(cell: Any) -> Any:
    """Return a value that survives a spreadsheet, which may rewrite `007` as `7` in one column only."""
    number = parse_number(cell)
    return str(cell) if number is None else number


def _parse_name(name: Any) -> Any:
    name = memory.convert_to_path(name)
    if isinstance(name, np.generic):
        name = name.item()
    if isinstance(name, os.PathLike):
        return os.fspath(name)
    return decode_label_studio_path(name) if isinstance(name, str) else name


def _read_label_studio_export(file: Path) -> list[LabelledRow]:
    """Read the full or the minimal JSON export. A task that was skipped or not annotated gives no row."""
    try:
        rows = []
        for task in json.loads("\n".join(read_lines(file))):
            data = task.get("data", task)
            name, choices = _parse_name(data.get("path") or data["image"]), _get_choices(task)
            if len(choices) > 1:
                raise InputError(
                    f"{file} gives {name} several labels: {format_truncated_list(sorted(choices))}. Keep one."
                )
            rows += [LabelledRow(name, choice, data.get(KEY_COLUMN, "")) for choice in choices]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is not Label Studio's JSON export of images and choices ({error!r})") from error
    return rows


def _get_choices(task: dict[str, Any]) -> set[str]:
    if "data" not in task:
        choice = task.get("choice")
        return set(choice["choices"]) if isinstance(choice, dict) else {choice} if choice else set()
    annotations = [annotation for annotation in task.get("annotations", ()) if not annotation.get("was_cancelled")]
    results = [result for annotation in annotations for result in annotation["result"]]
    return {choice for result in results for choice in result["value"].get("choices", ())}
