"""Select the runs of a comparison, so that its cells differ only in the settings on its axes.

A function that excludes runs appends a sentence for the caption to `notes`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error
from tasclib.reports.aggregation import TASK_COLUMNS
from tasclib.settings.fields import get_fields
from tasclib.settings.groups import Encoder

NOT_APPLICABLE = "-"  # the label on an axis for a method that does not accept its setting
_ENCODER_NAMES = {"encoder", "model", "pretrained"}
_SHARED_SETTINGS = {*get_fields(Encoder), "preset"}  # every method has these
_MAX_LISTED_VALUES = 12


def get_sort_key(value: Any) -> tuple[Any, ...]:
    """Return a key that sorts numbers before text, and the integers in text by value: "10/0/4" before "10/0/11"."""
    if not isinstance(value, str):
        return 0, value
    return 1, *(int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", value)))


def format_values(column: pd.Series, max_count: int = _MAX_LISTED_VALUES) -> str:
    """List the distinct values of `column` in order, for a message."""
    return format_truncated_list(sorted(column.dropna().unique(), key=get_sort_key), max_count)


def match_value(column: pd.Series, requested: Any) -> pd.Series:
    """Return a mask of the rows that have `requested`, which may be text: "1" matches 1.0, and "true" matches True."""
    return column.isin([value for value in column.dropna().unique() if _is_equal(value, requested)])


def _is_equal(value: Any, requested: Any) -> bool:
    if pd.api.types.is_bool(value):
        return str(value) == str(requested).title()
    if isinstance(value, str):
        return value == str(requested)
    try:
        return float(value) == float(requested)
    except ValueError, TypeError:
        return False


def apply_filters(runs: pd.DataFrame, filters: Mapping[str, Any]) -> pd.DataFrame:
    """Select the runs with one of the values in `filters` for each setting, or whose method lacks that setting."""
    for name, requested in filters.items():
        mask = runs[name].isna()
        for value in requested if isinstance(requested, list | tuple | set) else [requested]:
            matches = match_value(runs[name], value)
            if not matches.any():
                raise InputError(f"No run has {name}={value}. Its values are: {format_values(runs[name])}.")
            mask |= matches
        runs = runs[mask]
    return runs


def check_names(names: Iterable[str], settings: Sequence[str]) -> None:
    """Raise `InputError` for a name that is not in `settings`."""
    for name in names:
        if name not in settings:
            raise make_unknown_name_error("setting", name, settings)


def select_with_metric(runs: pd.DataFrame, metric: str, notes: list[str]) -> pd.DataFrame:
    """Select the runs that have `metric`."""
    has_metric = runs[metric].notna()
    if not has_metric.any():
        raise InputError(f"None of these runs has the metric {metric}")
    if not has_metric.all():
        notes.append(f"{(~has_metric).sum():,} runs have no {metric}.")
    return runs[has_metric]


def select_with_axes(runs: pd.DataFrame, axes: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """Select the runs of the one method that accepts every setting in `axes`, unless `method` is an axis."""
    if "method" in axes:
        return runs
    lacks_axis = runs[list(axes)].isna().any(axis="columns")
    if lacks_axis.all():
        raise InputError(f"No method accepts all of {format_truncated_list(axes)}")
    if lacks_axis.any():
        notes.append(f"Left out, as they do not take these settings: {format_values(runs.method[lacks_axis])}.")
    runs = runs[~lacks_axis]
    if runs.method.nunique() > 1:
        raise _make_mixed_values_error("method", runs.method)
    return runs


def fix_other_settings(
    runs: pd.DataFrame, settings: Sequence[str], axes: Sequence[str], filters: Mapping[str, Any], notes: list[str]
) -> pd.DataFrame:
    """Fix each of `settings` that is not in `axes` at one value, which is its default if the runs have several.

    Raises `InputError` if no run has the default, or if `filters` asks for several values.
    """
    variable_names = {*axes, *TASK_COLUMNS, "seed", "method", "encoder"}
    if _ENCODER_NAMES & set(axes):
        variable_names |= _ENCODER_NAMES
    changed_names = get_changed_columns(runs) | {"preset"}
    other_names = [name for name in settings if name in changed_names and name not in variable_names]
    is_default = pd.DataFrame(
        {name: [name.removesuffix("_setting") not in changed for changed in runs.changed] for name in other_names},
        runs.index,
    )
    is_default["preset"] = runs.preset == "fast"
    fixed_names = []
    for name in other_names:
        for group in [runs] if name in _SHARED_SETTINGS else [group for _, group in runs.groupby("method")]:
            has_default = is_default[name][group.index]
            if has_default.all() or group[name].nunique() == 1:
                continue
            is_filtered = name in filters or (name in _ENCODER_NAMES and bool(_ENCODER_NAMES & filters.keys()))
            if is_filtered or not has_default.any():
                raise _make_mixed_values_error(name, group[name])
            runs = runs.drop(group.index[~has_default])
            fixed_names.append(name)
    if fixed_names:
        notes.append(f"Held at their defaults: {', '.join(dict.fromkeys(fixed_names))}.")
    for name in other_names:
        for method, group in runs[~is_default[name][runs.index]].groupby("method"):
            if name not in _ENCODER_NAMES:
                notes.append(f"{method} has {name}={group[name].iloc[0]}.")
    return runs


def get_changed_columns(runs: pd.DataFrame) -> set[str]:
    """Return the columns of the settings that any run changes from its default."""
    names = {name for changed in runs.changed for name in changed}
    return {f"{name}_setting" if f"{name}_setting" in runs else name for name in names}


def _make_mixed_values_error(name: str, values: pd.Series) -> InputError:
    return InputError(
        f"The runs differ in {name} ({format_values(values)}), and a mean would mix them. "
        f"Put {name} in the rows or columns, or filter by it."
    )


def select_common_tasks(runs: pd.DataFrame, axes: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """Select the tasks that all compared cells have, and the seeds that have all those tasks in all those cells.

    Cells are compared if they agree in every column of the task that is in `axes`.
    """
    task_axes = [name for name in axes if name in TASK_COLUMNS]
    unit = [*TASK_COLUMNS] if "seed" in axes else [*TASK_COLUMNS, "seed"]
    selections = []
    for _, group in runs.groupby(task_axes) if task_axes else [((), runs)]:
        cell_ids = group.groupby(list(axes), sort=False).ngroup()
        is_common = cell_ids.groupby([group[name] for name in unit]).transform("nunique") == cell_ids.nunique()
        common = group[is_common]
        task_ids = common.groupby(TASK_COLUMNS).ngroup()
        complete = common[task_ids.groupby(common.seed).transform("nunique") == task_ids.nunique()]
        if complete.empty:
            problem = "The cells have no task and seed in common" if common.empty else "No seed has run every task"
            varying = format_truncated_list(name for name in unit if group[name].nunique() > 1)
            raise InputError(
                f"{problem}, so the means can't be compared. "
                f"Filter to one set of runs, or put {varying} in the rows or columns."
            )
        selections.append(complete)
    selected = pd.concat(selections)
    if len(selected) < len(runs):
        notes.append(
            "Only the tasks that every compared cell has are used, with the seeds that have run them all: "
            f"{len(runs) - len(selected):,} of {len(runs):,} runs are left out."
        )
    return selected
