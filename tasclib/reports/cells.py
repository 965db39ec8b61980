"""Arrange the statistics of `aggregate` as a table's cells, and save tables in a results directory."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tasclib.experiments.results import Results
from tasclib.reports.aggregation import WEIGHTING
from tasclib.reports.formats import NOT_RUN, Cell, Table
from tasclib.settings.methods import ALL_PRESETS, METHODS

DEFAULT_SEED_COUNT = 3
CELL_NOTE = f"Percent; mean ± standard deviation over {DEFAULT_SEED_COUNT} seeds unless stated. {WEIGHTING}"
_LAST_METHODS = ("names_only", "tasc", "tasc_plus")


def tabulate(
    columns: Mapping[str, pd.DataFrame], required_rows: Iterable[Any] = (), seed_column: bool = False
) -> pd.DataFrame:
    """Arrange aggregated columns as `Cell`s, after a capitalized column for each level of their index.

    A cell's note states a seed count other than 3, or how many tasks an incomplete mean has.

    Parameters
    ----------
    columns : the result of `aggregate` for each heading, all with the same `by`.
    required_rows : index values that come first, in this order, even if they have no runs.
    seed_column : whether to state the seed count in a column of its own, for the rows whose cells share one.
    """
    statistics = [column.to_dict("index") for column in columns.values()]
    labels = dict.fromkeys([*required_rows, *(label for column in statistics for label in column)])
    label_headings = [name.capitalize() for name in next(iter(columns.values())).index.names]
    rows = []
    for label in labels:
        row = [column.get(label) for column in statistics]
        seed_counts = {values["seeds"] for values in row if values and values["seeds"]}
        shared_count = seed_counts.pop() if seed_column and len(seed_counts) == 1 else None
        cells = [_make_cell(values, shared_count or DEFAULT_SEED_COUNT) for values in row]
        rows.append([*(label if isinstance(label, tuple) else [label]), shared_count, *cells])
    frame = pd.DataFrame(rows, columns=[*label_headings, "Seeds", *columns], dtype=object)
    return frame if seed_column else frame.drop(columns="Seeds")


def _make_cell(values: Mapping[str, Any] | None, stated_seed_count: int) -> Cell:
    if values is None:
        return Cell()
    if not (seed_count := values["seeds"]):
        return Cell(note=f"{values['tasks']} of {values['expected_tasks']} tasks done")
    note = "" if seed_count == stated_seed_count else f"{seed_count} seed{'s' * (seed_count > 1)}"
    return Cell(values["mean"], values["sd"], seed_count, note)


def make_cells(values: pd.Series, number_format: str = ".1f") -> pd.Series:
    """Convert plain numbers to `Cell`s. A missing value stays missing."""
    return values.astype(object).map(lambda value: Cell(value, number_format=number_format), na_action="ignore")


def get_method_title(method: str) -> str:
    """Return the title of a built-in method, or the stem of a method file."""
    return METHODS[method].title if method in METHODS else Path(method).stem


def rank_labels(labels: pd.Series) -> pd.Series:
    """Rank methods or presets, as a key for `sort_values`: the baselines, method files, then ours; fast to paper."""
    baselines = [method for method in METHODS if method not in _LAST_METHODS]
    others = sorted(set(labels) - {*METHODS, *ALL_PRESETS})
    return labels.map([*baselines, *others, *_LAST_METHODS, *ALL_PRESETS].index)


def make_file_stem(name: str, *qualifiers: str) -> str:
    """Append to `name` each data set, method or preset in `qualifiers` that is not the default one."""
    parts = [name, *(part for part in qualifiers if part not in ("office31", "tasc", "fast"))]
    return re.sub(r"[^\w~-]", "_", "_".join(parts))


def find_best(cells: pd.DataFrame, within: str = "", minimized: Iterable[str] = ()) -> frozenset[tuple[int, int]]:
    """Find the (row, column) positions of each column's best `Cell`s to one decimal, where there are several.

    Rows are compared if they agree in the column `within`. The lowest is the best in the columns `minimized`.
    """
    means = cells.map(lambda cell: round(cell.mean, 1) if isinstance(cell, Cell) else np.nan).astype(float)
    means[list(minimized)] *= -1
    groups = means.groupby(cells[within].to_numpy() if within else np.zeros(len(cells)))
    is_best = (means == groups.transform("max")) & (groups.transform("count") > 1)
    return frozenset((row, column) for row, column in np.argwhere(is_best.to_numpy()).tolist())


def save_table(
    results: Results, name: str, caption: str, cells: pd.DataFrame, bold: frozenset[tuple[int, int]] = frozenset()
) -> Table:
    """Write `cells` to `tables/<name>` in `results` as CSV, Markdown and LaTeX, and return the table for display."""
    table = Table(" ".join(caption.split()), cells if len(cells) else pd.DataFrame({"Result": [NOT_RUN]}), bold)
    table.write(results.directory / "tables" / name)
    return table
