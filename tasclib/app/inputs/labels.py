"""Converting the labels of a list, a table or the `labels` argument to classes."""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tasclib.app.inputs.lists import Entry
from tasclib.data.directories import find_split_names
from tasclib.data.names import (
    ClassNames,
    is_missing_label,
    normalize_label,
    normalize_unicode,
    parse_number,
    unwrap_label,
)
from tasclib.errors import InputError, format_truncated_list


def get_declared_labels(class_names: ClassNames | None) -> set[str]:
    """Return the keys of a `class_names` mapping. These are classes even if they look like missing values."""
    return set(map(normalize_unicode, getattr(class_names, "keys", tuple)()))


def has_numeric_keys(class_names: ClassNames | None) -> bool:
    """Return whether `class_names` refers to numeric labels, which must then stay numbers."""
    is_list = class_names is not None and not hasattr(class_names, "keys")
    return is_list or any(parse_number(key) is not None for key in get_declared_labels(class_names))


def resolve_labels(file: Path, entries: list[Entry], class_names: ClassNames | None = None) -> list[str]:
    """Return each entry's class. Integers become the images' directory names if the two correspond one to one."""
    label_by_line = {entry.line: _clean_cell(entry.label, f"{file}, line {entry.line}") for entry in entries}
    check_missing_labels(label_by_line, class_names, f"{file} gives no label on line")
    labels = list(label_by_line.values())

    keys = {label: normalize_label(label) for label in set(labels)}
    integers = {label: str(int(key)) for label, key in keys.items() if not isinstance(key, str) and key == int(key)}
    if len(integers) < len(keys):
        labels = merge_spellings(labels, normalize_label)
    else:
        labels = [integers[label] for label in labels]
        labels = labels if has_numeric_keys(class_names) else _replace_with_directory_names(entries, labels)

    first_by_path: dict[str, tuple[int, str]] = {}
    for entry, label in zip(entries, labels):
        first_line, first_label = first_by_path.setdefault(entry.path, (entry.line, label))
        if first_label != label:
            raise InputError(
                f"{file} labels {entry.path} both {first_label!r} (line {first_line}) and {label!r} "
                f"(line {entry.line}). An image has one class: keep one of the lines."
            )
    return labels


def _clean_cell(cell: str, location: str) -> str:
    words = cell.strip("[]").replace(", ", " ").split()
    are_numbers = len(words) > 1 and all(parse_number(word) is not None for word in words)
    return " ".join(normalize_unicode(unwrap_label(words if are_numbers else cell, location)).split())


def check_missing_labels(labels: dict[int, Any], class_names: ClassNames | None, prefix: str) -> None:
    """Raise an InputError that lists, after `prefix`, the line or row numbers of the missing `labels`."""
    declared = get_declared_labels(class_names)
    markers = {label for label in set(labels.values()) if is_missing_label(label) and label not in declared}
    if numbers := [number for number, label in labels.items() if label in markers]:
        message = f"{prefix} {format_truncated_list(numbers)}. Fill in those labels, or remove the images."
        if placeholders := format_truncated_list(sorted(map(repr, markers - {""}))):
            message += f" {placeholders} counts as missing. If it is a class, name it in a class_names mapping."
        raise InputError(message)


def merge_spellings(labels: list[str], normalize: Callable[[str], Hashable]) -> list[str]:
    """Replace each label with the most common spelling among those that `normalize` maps to the same key."""
    by_key: dict[Hashable, str] = {}
    spellings = {label: by_key.setdefault(normalize(label), label) for label, _ in Counter(labels).most_common()}
    return [spellings[label] for label in labels]


def _replace_with_directory_names(entries: list[Entry], labels: list[str]) -> list[str]:
    names = [os.path.basename(os.path.dirname(entry.path)) for entry in entries]
    distinct = set(names)
    is_bijection = len(set(labels)) == len(distinct) == len(set(zip(labels, names)))
    are_words = all(distinct) and any(parse_number(name) is None for name in distinct)
    return names if is_bijection and are_words and not find_split_names(distinct) else labels


def convert_label_array(labels: Any, image_count: int) -> list[Any]:
    """Convert the `labels` argument to `image_count` plain Python values."""
    # With dtype=object, because NumPy would turn a NaN among strings into the class "nan".
    objects = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels, dtype=object)
    if objects.shape != (image_count,):
        raise InputError(f"There are {image_count} images, and labels of shape {objects.shape}")
    values = [unwrap_label(label, f"labels, row {row}") for row, label in enumerate(objects)]
    if blank := [row for row, label in enumerate(values) if pd.isna(label) or not str(label).strip()]:
        raise InputError(f"`labels` has no label in row {format_truncated_list(blank)}")
    return np.asarray(values).tolist()
