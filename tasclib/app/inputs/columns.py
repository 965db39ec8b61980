"""Selecting the columns of a table that hold the images and their labels."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from tasclib.data.benchmarks import normalize_name
from tasclib.data.image_formats import is_image, is_standard_image
from tasclib.data.names import parse_number
from tasclib.errors import InputError, format_truncated_list

# Column names after `normalize_name`, in order of preference.
PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "fname", "image", "img"),
    *("imagefile", "imagefilename", "imagename", "imgname", "imageid", "imgid", "fileid", "isicid", "idcode"),
)
ID_NAME = "id"  # often a row number, so it identifies the images only if no other column does
LABEL_NAMES = (
    *("label", "labels", "labelname", "class", "classname", "classlabel", "category", "categoryname", "choice"),
    *("labelid", "classid", "categoryid"),
)
_METADATA_NAMES = (
    *("", "unnamed0", "index", "idx", "row", ID_NAME, "split", "set", "subset", "fold", "kfold"),
    *("width", "height", "size", "date", "note", "notes", "comment", "comments", "remark", "remarks"),
    *("text", "caption", "url"),
    *("annotationid", "annotator", "createdat", "updatedat", "leadtime"),  # written by Label Studio
)
_NUMERIC_LABEL_NAMES = ("target", "y", "diagnosis", "level", "grade")  # other numeric columns may be measurements
_ONE_HOT_WORDS = {"true": 1, "false": 0, "": 0}
_UNLABELLED_NAME = "unlabeled"  # Roboflow's one-hot column for images without a class
_SAMPLE_ROW_COUNT = 200
_MAX_COLUMNS_IN_MESSAGE = 30


def get_header_names(*custom_names: str | None) -> set[str]:
    """Return the normalized column names by which a header is recognised, including `custom_names`."""
    return {*PATH_NAMES, ID_NAME, *LABEL_NAMES, *(normalize_name(str(name)) for name in custom_names if name)} - {""}


def select_path_column(file: Path, table: pd.DataFrame, path_column: str | None) -> str:
    """Return `path_column` if it is set, or else the column of image paths, or else one named like an image id."""
    if path_column is not None:
        return _find_column(file, table, path_column, "path_column")
    images = _find_image_columns(table)
    candidates = _filter_names(images, PATH_NAMES) or images
    candidates = candidates or _filter_names(table, PATH_NAMES) or _filter_names(table, [ID_NAME])
    _check_unique(file, table, candidates)
    candidates = [name for name in candidates if any(map(is_standard_image, table[name]))] or candidates
    for name in candidates:  # `path` and `filename` agree if each path ends in its row's file name
        if all(_ends_with(table[name], table[other]) for other in candidates if other != name):
            return name
    raise _make_ambiguous_column_error(file, table, "path_column")


def read_labels(
    file: Path, table: pd.DataFrame, path_column: str, label_column: str | None, prefer_numbers: bool
) -> list[str]:
    """Return each row's label as written.

    Parameters
    ----------
    file, table, path_column
        The file, for error messages; its table; and the table's column of images.
    label_column
        A column, or one-hot columns separated by commas. None selects a column named like a label, or else one-hot
        columns, or else the only other column.
    prefer_numbers
        Whether to select class ids when the table has both class ids and class names.
    """
    if label_column is not None:
        requested = [label_column] if label_column in table else str(label_column).split(",")
        names = [_find_column(file, table, name, "label_column") for name in requested]
        if path_column in names:
            raise InputError(f"{file}: the column {path_column!r} holds the images, so it can't be the label_column")
        return _decode_one_hot(file, table[names]) if len(names) > 1 else table[names[0]].tolist()

    excluded = {path_column, *_find_image_columns(table)}
    others = [name for name in table if name not in excluded and normalize_name(name) not in _METADATA_NAMES]
    matching = _filter_names(others, LABEL_NAMES)
    _check_unique(file, table, matching or others)
    if matching:
        class_count = len(table[matching].drop_duplicates())
        if all(table[name].nunique() == class_count for name in matching):  # the columns group the rows identically
            return table[max(matching, key=lambda name: _is_numeric(table[name]) == prefer_numbers)].tolist()
    elif len(others) > 1 and all(_parse_indicators(table[name]).notna().mean() > 0.5 for name in others):
        return _decode_one_hot(file, table[others])
    elif len(nonempty := [name for name in others if any(table[name])]) == 1:
        name = nonempty[0]
        if not _is_numeric(table[name]) or name.isdecimal() or normalize_name(name) in _NUMERIC_LABEL_NAMES:
            return table[name].tolist()
    raise _make_ambiguous_column_error(file, table, "label_column")


def _parse_indicators(column: pd.Series) -> pd.Series:
    """Map one-hot cells to 1 or 0, and any other value to NaN."""
    values = {cell: _ONE_HOT_WORDS.get(cell.lower(), parse_number(cell)) for cell in set(column)}
    return column.map({cell: float(value) for cell, value in values.items() if value is not None and value in (0, 1)})


def _decode_one_hot(file: Path, table: pd.DataFrame) -> list[str]:
    """Return the name of each row's set column, or an empty label if none is set."""
    indicators, names = table.apply(_parse_indicators), format_truncated_list(table)
    hint = "or name the column of labels with label_column (--label-column)."
    for name in table:
        if len(invalid := indicators.index[indicators[name].isna()]):
            raise InputError(
                f"{file}, line {invalid[0]}: the columns {names} look one-hot, but {name!r} holds "
                f"{table.at[invalid[0], name]!r}. Make it 0 or 1, {hint}"
            )
    counts = indicators.sum(axis=1)
    if len(lines := counts.index[counts > 1]):
        raise InputError(
            f"{file} sets several of the columns {names} on line {format_truncated_list(lines)}, "
            f"and an image has one class. Set one column in each row, {hint}"
        )
    prefix = re.split(r"(?<=[_ ])", os.path.commonprefix(list(table)))[0]  # `pandas.get_dummies` writes `label_cat`
    prefix = prefix if prefix.endswith(("_", " ")) and normalize_name(prefix) in LABEL_NAMES else ""
    labels = {name: "" if normalize_name(name) == _UNLABELLED_NAME else name.removeprefix(prefix) for name in table}
    return [labels[name] if count else "" for name, count in zip(indicators.idxmax(axis=1), counts)]


def _find_image_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns in which most non-empty cells end in an image suffix."""
    sample = table.head(_SAMPLE_ROW_COUNT)
    return [name for name, cells in sample.items() if 2 * sum(map(is_image, cells)) > sum(map(bool, cells))]


def _filter_names(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the columns whose normalized name is in `names`, in the order of `names`."""
    return [column for name in names for column in columns if normalize_name(column) == name]


def _ends_with(paths: pd.Series, names: pd.Series) -> bool:
    return all(path == name or path.endswith((f"/{name}", f"\\{name}")) for path, name in zip(paths, names))


def _is_numeric(column: pd.Series) -> bool:
    return all(parse_number(cell) is not None for cell in set(column))


def _find_column(file: Path, table: pd.DataFrame, requested: str, setting: str) -> str:
    matches = [name for name in table if name == str(requested).strip()]
    matches = matches or _filter_names(table, [normalize_name(str(requested))])
    if not matches:
        raise InputError(f"{file} has no column {requested!r} for {setting}. {_describe_columns(table)}")
    if len(matches) > 1:
        raise InputError(f"{file} has two columns of the same name, {matches[0]!r}. Rename one.")
    return matches[0]


def _check_unique(file: Path, table: pd.DataFrame, names: list[str]) -> None:
    for name in names:
        _find_column(file, table, name, "")


def _describe_columns(table: pd.DataFrame) -> str:
    return f"Its columns are {format_truncated_list(map(repr, table), _MAX_COLUMNS_IN_MESSAGE)}."


def _make_ambiguous_column_error(file: Path, table: pd.DataFrame, setting: str) -> InputError:
    contents = "images" if setting == "path_column" else "labels"
    hint = " For one-hot labels, name all their columns, separated by commas." if contents == "labels" else ""
    return InputError(
        f"Can't tell which column of {file} holds the {contents}. {_describe_columns(table)} "
        f"Name it with {setting} (--{setting.replace('_', '-')}).{hint}"
    )
