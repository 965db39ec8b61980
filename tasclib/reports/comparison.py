"""Compare any settings of the stored runs, on the same tasks and seeds."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tasclib.errors import InputError, make_unknown_name_error
from tasclib.experiments.records import Record
from tasclib.experiments.results import Directories
from tasclib.reports import differences, selection
from tasclib.reports.aggregation import TASK_COLUMNS, WEIGHTING, aggregate
from tasclib.reports.formats import Cell, Table, format_csv
from tasclib.reports.frames import METADATA_COLUMNS, load_results, records_to_frame
from tasclib.utils.storage import write_text

if TYPE_CHECKING:
    from tasclib.reports.plots import Figure

DEFAULT_METRIC = "blind_score"
IMAGE_SUFFIXES, _TEXT_SUFFIXES = (".png", ".pdf", ".svg"), (".md", ".csv", ".tex")
PLOTS = ("heatmap", "curve")
_LINE_WIDTH = 110
_LOWER_IS_BETTER = ("K_error", "seconds")
_SELF_EXPLANATORY_AXES = {"method", "encoder", "dataset", "scenario", "source", "target"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    cells : a row for each cell, with its settings, `mean`, `sd` over seeds, and the numbers of `tasks` and `seeds`.
        Against a reference, it also has `difference`, with its interval from `low` to `high`, and its `p_value`.
    rows, columns : the settings on each axis.
    metric : the metric that was averaged.
    caption : what was averaged, with which weights, and which runs were excluded.
    """

    cells: pd.DataFrame
    rows: list[str]
    columns: list[str]
    metric: str
    caption: str

    @property
    def is_paired(self) -> bool:
        """Whether it shows differences from a reference."""
        return "difference" in self.cells

    def pivot(self, values: str = "mean") -> pd.DataFrame:
        """Lay out the column `values` of `cells` by the comparison's rows and columns."""
        index, headings = self._join_labels(self.rows), self._join_labels(self.columns)
        wide = pd.Series(self.cells[values].to_numpy(), [index, headings]).unstack()
        order = _sort_cells(self.cells, self.columns).index
        wide = wide.loc[index.unique(), headings[order].unique()]
        return wide.rename_axis(index=", ".join(self.rows), columns=", ".join(self.columns))

    def _join_labels(self, names: list[str]) -> pd.Series:
        if not names:
            return pd.Series(self.metric, self.cells.index)
        return self.cells[names].map(str).agg(", ".join, axis="columns")

    def _prepend_labels(self, wide: pd.DataFrame) -> pd.DataFrame:
        labels = self.cells[self.rows].drop_duplicates().reset_index(drop=True)
        return pd.concat([labels, wide.reset_index(drop=True).rename_axis(columns=None)], axis="columns")

    def to_table(self) -> Table:
        """Arrange the cells as a table, with the best in bold."""
        cells = [self._make_cell(row) for row in self.cells.to_dict("records")]
        formatted = replace(self, cells=self.cells.assign(cell=cells, is_best=self._find_best_cells()))
        wide = formatted.pivot("cell").map(lambda cell: cell if isinstance(cell, Cell) else Cell())
        if not set(self.columns) <= _SELF_EXPLANATORY_AXES:
            wide.columns = [f"{', '.join(self.columns)} = {heading}" for heading in wide.columns]
        positions = np.argwhere(formatted.pivot("is_best").eq(True).to_numpy()).tolist()
        bold = frozenset((row, column + len(self.rows)) for row, column in positions)
        frame = self._prepend_labels(wide).map(lambda value: value if isinstance(value, Cell) else str(value))
        return Table(self.caption, frame, bold)

    def _find_best_cells(self) -> pd.Series:
        """Return a mask of the best among the cells that share their tasks. A paired one's interval must exclude 0."""
        task_axes = [name for name in self.rows + self.columns if name in TASK_COLUMNS]
        groups = self.cells.groupby(task_axes or np.zeros(len(self.cells)))["mean"]
        best_means = groups.transform("min" if self.metric in _LOWER_IS_BETTER else "max")
        is_best = (self.cells["mean"] == best_means) & (groups.transform("size") > 1)
        return is_best & ((self.cells.low > 0) | (self.cells.high < 0)) if self.is_paired else is_best

    def _make_cell(self, row: Mapping[str, Any]) -> Cell:
        if not self.is_paired:
            return Cell(row["mean"], row["sd"])
        if row["is_reference"] or pd.isna(row["difference"]):
            return Cell(row["mean"], note="reference" if row["is_reference"] else "no reference")
        p_value = "p < 0.001" if row["p_value"] < 0.001 else f"p = {row['p_value']:.3f}"
        interval = "" if pd.isna(row["low"]) else f" [{row['low']:+.1f}, {row['high']:+.1f}], {p_value}"
        return Cell(row["difference"], number_format="+.1f", interval=interval)

    def plot(self, kind: str | None = None) -> Figure:
        """Plot a "heatmap", or a "curve" along the rows. The default is a heat map if there are columns."""
        from tasclib.reports import comparison_plots  # seaborn takes a second to import

        kind = kind or ("heatmap" if self.columns else "curve")
        if kind not in PLOTS:
            raise make_unknown_name_error("plot", kind, PLOTS)
        means = self.pivot("difference" if self.is_paired else "mean").astype(float)
        label = f"difference in {self.metric}" if self.is_paired else self.metric
        if kind == "heatmap":
            return comparison_plots.plot_heatmap(means, label, self.caption, self.is_paired)
        if self.is_paired:
            low, high = self.pivot("low"), self.pivot("high")
        else:
            low, high = means - self.pivot("sd"), means + self.pivot("sd")
        return comparison_plots.plot_curves(means, low, high, label, self.caption)

    def write(self, path: str | Path, plot: str | None = None) -> None:
        """Write Markdown, numeric CSV, LaTeX, or the `plot` as PNG, PDF or SVG, according to the suffix of `path`."""
        path = Path(path).expanduser()
        match suffix := path.suffix.lower():
            case ".csv":
                wide = self._prepend_labels(self.pivot().join(self.pivot("sd").add_suffix(" sd")).round(4))
                write_text(path, format_csv(self.cells if self.is_paired else wide))
            case ".md":
                write_text(path, self.to_table().to_markdown())
            case ".tex":
                write_text(path, self.to_table().to_latex(path.stem))
            case _ if suffix in IMAGE_SUFFIXES:
                self.plot(plot).write(path)
            case _:
                raise InputError(
                    f"{path} has no supported suffix. Use one of {', '.join(_TEXT_SUFFIXES + IMAGE_SUFFIXES)}."
                )

    def __repr__(self) -> str:
        return f"{textwrap.fill(self.caption, _LINE_WIDTH)}\n\n{self.to_table().frame.to_string(index=False)}"

    def _repr_markdown_(self) -> str:
        return self.to_table().to_markdown()


def compare(
    results: pd.DataFrame | Directories = None,
    rows: str | Sequence[str] = "method",
    columns: str | Sequence[str] = (),
    metric: str = DEFAULT_METRIC,
    filters: Mapping[str, Any] | None = None,
    against: Any = None,
) -> Comparison:
    """Average a metric for each value of the settings in `rows` and `columns`.

    The caption states which runs were excluded to make the cells comparable.

    Parameters
    ----------
    results : one results directory or several, or a frame from `load_results`.
    rows, columns : the settings on each axis.
    metric : a metric of the records, or "seconds".
    filters : the value, or the values, to retain for each setting.
    against : a value on an axis, such as "tasc" or "K0=100". The other cells show their paired differences from it.
    """
    runs = results if isinstance(results, pd.DataFrame) else load_results(results)
    if runs.stale.all():
        raise InputError("There are no current runs to compare.")
    rows, columns = ([names] if isinstance(names, str) else list(names) for names in (rows, columns))
    axes, filters, settings = rows + columns, filters or {}, runs.attrs["settings"]
    selection.check_names([*axes, *filters], settings)
    if not rows or len(set(axes)) < len(axes):
        raise InputError("A comparison needs a setting for its rows, and each setting can be on one axis only")
    metrics = [name for name in runs if name not in settings and name not in METADATA_COLUMNS]
    if metric not in metrics:
        raise make_unknown_name_error("metric", metric, metrics)

    notes: list[str] = []
    runs = selection.apply_filters(runs[~runs.stale].reset_index(drop=True), filters)
    runs = selection.select_with_metric(runs, metric, notes)
    runs = selection.select_with_axes(runs, axes, notes)
    runs = selection.fix_other_settings(runs, settings, axes, filters, notes)
    for name in axes:
        runs[name] = runs[name].astype(object).where(runs[name].notna(), selection.NOT_APPLICABLE)
    runs = selection.select_common_tasks(runs, axes, notes)

    cells = aggregate(runs, axes, metric)[["mean", "sd", "tasks", "seeds"]].reset_index()
    cells = _sort_cells(cells.astype(dict.fromkeys(axes, object)), axes).reset_index(drop=True)
    caption = [_describe_cells(runs, cells, axes, metric), WEIGHTING]
    if against is not None:
        reference = differences.resolve_reference(runs, axes, against)
        cells = cells.merge(differences.compute_differences(runs, axes, metric, reference), how="left", on=axes)
        caption.append(
            f"Paired differences from {', '.join(f'{name}={value}' for name, value in reference.items())}, "
            f"with {differences.CONFIDENCE:.0%} t intervals and two-sided p-values over the tasks, or over the seeds "
            "where there is one task."
        )
    elif cells.seeds.max() > 1:
        caption.append("± is the standard deviation over seeds.")
    return Comparison(cells, rows, columns, metric, " ".join(caption + notes))


def compare_sweep(records: Sequence[Record]) -> Comparison:
    """Compare a sweep's `records` by the settings that vary, with a column for each data set or else each scenario."""
    runs = records_to_frame(records)
    changed = selection.get_changed_columns(runs) - {*TASK_COLUMNS, "model", "pretrained"}
    candidates = ["method", "preset", "encoder", *(name for name in runs.attrs["settings"] if name in changed)]
    rows = [name for name in candidates if runs[name].nunique() > 1 or (name in changed and runs[name].hasnans)]
    return compare(runs, rows or ["method"], "dataset" if runs.dataset.nunique() > 1 else "scenario")


def _sort_cells(cells: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    keys = {index: [selection.get_sort_key(cells.at[index, name]) for name in axes] for index in cells.index}
    return cells.loc[sorted(keys, key=keys.__getitem__)]


def _describe_cells(runs: pd.DataFrame, cells: pd.DataFrame, axes: list[str], metric: str) -> str:
    def format_count(name: str) -> str:
        low, high = cells[name].min(), cells[name].max()
        return f"{low} to {high} {name}" if low < high else f"{low} {name if low > 1 else name[:-1]}"

    names = [name for name in ("method", "encoder", "dataset", "scenario") if name not in axes]
    scope = "; ".join(f"{name}: {selection.format_values(runs[name], 8)}" for name in names)
    return f"Mean {metric} over {format_count('tasks')} and {format_count('seeds')}" + (
        f" ({scope})." if scope else "."
    )
