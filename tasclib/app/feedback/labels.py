"""Match the labels that a user gives with a model's classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tasclib.app.feedback.update import UNKNOWN
from tasclib.data.names import MAX_CLASSES, is_missing_label, normalize_label, unwrap_label
from tasclib.errors import InputError


def get_unknown_label(classes: Sequence[Any]) -> str:
    """Return the label of a rejected image, which differs from every label in `classes`."""
    class_labels = {str(label).lower() for label in classes}
    label = "unknown"
    while label in class_labels:
        label = f"<{label}>"
    return label


def parse_label(cell: Any, classes: Sequence[Any], location: str) -> Any:
    """Return the one label in `cell` as a Python scalar. A placeholder is refused, unless it is one of `classes`.

    `location` names the image or row in the error message.
    """
    label = unwrap_label(cell, location)
    if not pd.api.types.is_scalar(label) or (is_missing_label(label) and str(label) not in map(str, classes)):
        raise InputError(
            f"{location}: {cell!r} is not a label. Give a class name or {get_unknown_label(classes)!r}, or omit it."
        )
    return label.item() if isinstance(label, np.generic) else label


def encode_labels(labels: Sequence[Any], classes: Sequence[Any]) -> tuple[list[int], list[Any]]:
    """Return each label's index in `[*classes, *new_classes]`, and `new_classes`.

    A label matches a class exactly, or else after `normalize_label`. None and the unknown label get `UNKNOWN`.
    """
    index_by_text = {str(label): index for index, label in enumerate(classes)}
    index_by_key = {normalize_label(label): index for index, label in enumerate(classes)}
    index_by_key[normalize_label(get_unknown_label(classes))] = UNKNOWN
    indices: list[int] = []
    new_classes: list[Any] = []
    for label in labels:
        index = UNKNOWN if label is None else index_by_text.get(str(label), index_by_key.get(normalize_label(label)))
        if index is None:
            index = index_by_key[normalize_label(label)] = len(classes) + len(new_classes)
            new_classes.append(label)
        indices.append(index)
    if (class_count := len(classes) + len(new_classes)) > MAX_CLASSES:
        raise InputError(f"These labels make {class_count:,} classes; the limit is {MAX_CLASSES:,}")
    return indices, new_classes


def canonicalize_labels(labels: Sequence[Any], classes: Sequence[Any]) -> list[Any]:
    """Return each label in the spelling of its class, or None for the unknown label."""
    indices, new_classes = encode_labels(labels, classes)
    spellings = [*classes, *new_classes]
    return [None if index == UNKNOWN else spellings[index] for index in indices]
