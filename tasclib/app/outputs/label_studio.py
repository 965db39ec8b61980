"""Write predictions as Label Studio tasks. `TASC.correct` reads Label Studio's export."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import pandas as pd

from tasclib.app.inputs.corrections import KEY_COLUMN
from tasclib.app.inputs.locate import LOCAL_FILES
from tasclib.app.outputs.files import write_editable_file
from tasclib.errors import InputError

TASKS_FILE_NAME, INTERFACE_FILE_NAME = "label_studio.json", "label_studio.xml"


def write_tasks(predictions: pd.DataFrame, labels: Sequence[Any], directory: Path) -> Path:
    """Write a task for each readable image of `predictions`, and an interface that offers `labels`, to `directory`.

    Return the path that must be Label Studio's document root. Its subdirectory with the images is the local storage.
    """
    rows = predictions[predictions.error == ""]
    if rows.empty or not isinstance(rows.path.iloc[0], str):
        raise InputError("Label Studio needs image files, and these predictions have none")
    rows = rows.assign(path=rows.path.map(os.path.abspath))
    root = Path(os.path.commonpath([os.path.dirname(path) for path in rows.path])).parent
    tasks = [_make_task(row, root) for row in rows.to_dict("records")]
    write_editable_file(directory / TASKS_FILE_NAME, f"{json.dumps(tasks, allow_nan=False)}\n".encode())
    write_editable_file(directory / INTERFACE_FILE_NAME, _encode_interface(labels))
    return root


def _make_task(row: dict[str, Any], root: Path) -> dict[str, Any]:
    url = LOCAL_FILES + quote(os.fsencode(Path(row["path"]).relative_to(root).as_posix()))
    choice = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": [str(row["label"])]}}
    return {
        "data": {"image": url, "path": row["path"], KEY_COLUMN: row[KEY_COLUMN]},
        "predictions": [{"model_version": "tasclib", "score": round(row["score"], 4), "result": [choice]}],
    }


def _encode_interface(labels: Sequence[Any]) -> bytes:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    choices = ElementTree.SubElement(view, "Choices", name="choice", toName="image", choice="single")
    for label in labels:
        ElementTree.SubElement(choices, "Choice", value=str(label))
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="utf-8") + b"\n"
