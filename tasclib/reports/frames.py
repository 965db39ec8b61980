"""Load run records, and the paper's quoted tables, as DataFrames."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import pandas as pd
import yaml

from tasclib.config import IDENTITY, Config, get_file_settings
from tasclib.data.benchmarks import BENCHMARKS, SAMPLES, parse_counts
from tasclib.errors import InputError
from tasclib.experiments.identity import identify_run, resolve_config
from tasclib.experiments.records import Record, split_by_freshness
from tasclib.experiments.results import Directories, Results
from tasclib.reports.aggregation import TASK_COLUMNS
from tasclib.reports.formats import Cell, format_csv
from tasclib.settings.groups import COMMON_SETTINGS
from tasclib.utils.storage import ASSETS, write_text

METADATA_COLUMNS = ("arithmetic", "changed", "stale", "key", "record")  # neither settings nor metrics
QUOTED = "quoted from the paper"
_SUMMARY_METRICS = (
    *("score", "blind_score", "known_accuracy_closed", "known_accuracy", "unknown_accuracy", "accuracy"),
    *("h_score", "h3_score", "nmi", "auroc", "rejected", "K", "true_K", "name_similarity", "name_overlap"),
)


def load_results(results_dir: Directories = None, include_stale: bool = False) -> pd.DataFrame:
    """Load a row for each current run, with a column for each setting and metric.

    A setting that a run's method does not accept, or a metric that its task does not have, is missing. `encoder`
    names the model and weights together, `arithmetic` is the number format that the run used, `changed` lists the
    settings that are not at their defaults, and `record` is the path of the JSON file.

    Parameters
    ----------
    results_dir : one results directory or several. The default is the published results and `local/` inside them.
    include_stale : whether to add the stale records, whose `stale` is True.
    """
    results = Results.for_notebook(results_dir)
    for part in (results, *results.others):
        if not part.directories[0].is_dir():
            raise InputError(f"results_dir: there is no directory {part.directories[0]}")
    current, stale = split_by_freshness(results)
    return records_to_frame(current, stale if include_stale else ())


def records_to_frame(current: Iterable[Record], stale: Iterable[Record] = ()) -> pd.DataFrame:
    """Convert records to the frame of `load_results`, whose `attrs["settings"]` lists the columns of settings."""
    records = [*((record, False) for record in current), *((record, True) for record in stale)]
    settings = pd.DataFrame([_get_settings(record.config) for record, _ in records], dtype=object)
    settings = settings.apply(_infer_dtype) if records else pd.DataFrame(columns=[*COMMON_SETTINGS, "encoder"])
    metrics = pd.DataFrame([record.metrics | {"seconds": record.content.get("seconds")} for record, _ in records])
    metadata = pd.DataFrame([_get_metadata(*pair) for pair in records], columns=list(METADATA_COLUMNS))
    reserved_names = {*metrics, *METADATA_COLUMNS}
    settings = settings.rename(columns=lambda name: f"{name}_setting" if name in reserved_names else name)
    frame = pd.concat([settings, metrics, metadata.astype({"stale": bool})], axis="columns")
    frame.attrs["settings"] = list(settings)
    return frame


def _get_settings(config: Config) -> dict[str, Any]:
    return config.to_dict() | {"encoder": config.encoder.title}


def _get_metadata(record: Record, is_stale: bool) -> tuple[Any, ...]:
    return record.arithmetic, tuple(record.config.get_changed_settings()), is_stale, record.key, str(record.path)


def _infer_dtype(column: pd.Series) -> pd.Series:
    """Use a nullable dtype for integers and booleans where some runs lack the setting."""
    kind = pd.api.types.infer_dtype(column)
    if column.hasnans and kind in ("integer", "boolean"):
        return column.astype("Int64" if kind == "integer" else "boolean")
    return column.infer_objects()


def describe_records(runs: pd.DataFrame) -> str:
    """Count the current and the stale rows of `load_results(include_stale=True)`."""
    stale_count = runs.stale.sum()
    suffix = f"; {stale_count:,} stale records are excluded" if stale_count else ""
    return f"{len(runs) - stale_count:,} current records{suffix}"


def select_runs(runs: pd.DataFrame, /, *free_settings: str, **settings: Any) -> pd.DataFrame:
    """Select the current runs that have `settings`, and the default of every other setting.

    Parameters
    ----------
    runs : a frame from `load_results`.
    free_settings : settings that may have any value. So may the task, method, preset and seed, unless in `settings`.
    settings : a value, or a list of values, for each. A run whose method lacks the setting is retained.
    """
    variable_names = {*TASK_COLUMNS, *free_settings, *settings}
    mask = ~runs.stale & runs.changed.map(variable_names.issuperset).astype(bool)
    for name, values in settings.items():
        column = runs.get(f"{name}_setting", runs.get(name))
        if column is not None:
            mask &= column.isna() | column.isin(values if isinstance(values, list | tuple) else [values])
    return runs[mask]


def get_stored_settings(results: Results, /, **settings: Any) -> dict[str, Any]:
    """Validate one run's `settings`, and return them as records store them, with an alias in place of each path."""
    config = resolve_config(Config(**settings))
    if config.dataset not in BENCHMARKS | SAMPLES or get_file_settings(config.to_dict()):
        config = identify_run(config, results).portable
    return {name: getattr(config, name) for name in settings}


def summarize_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `summary.csv`: the main metrics of each run at default settings in a named scenario."""
    runs = select_runs(runs, class_order=0)
    summary = runs[runs.scenario.map(parse_counts).isna()].reindex(columns=[*IDENTITY, *_SUMMARY_METRICS])
    return summary.sort_values(list(IDENTITY), ignore_index=True)


def write_summary(results: Results, runs: pd.DataFrame | None = None) -> None:
    """Write `summary.csv` to `results`, from `runs` if its records are loaded already."""
    if runs is None:
        runs = records_to_frame(split_by_freshness(results)[0])
    write_text(results.directory / "summary.csv", format_csv(summarize_runs(runs).round(2)))


def load_quoted(table_name: str) -> pd.DataFrame:
    """Load a table of the paper, such as "table_A2", as `Cell`s that are indexed by its row labels."""
    table = _read_quoted_tables()[table_name]
    rows = {label: [*map(_parse_quoted_cell, figures.split())] for label, figures in table["rows"].items()}
    return pd.DataFrame.from_dict(rows, orient="index", columns=table["columns"])


def _parse_quoted_cell(text: str) -> Cell | None:
    return None if text == "-" else Cell(float(text), number_format=f".{len(text.partition('.')[2])}f")


@cache
def _read_quoted_tables() -> dict[str, Any]:
    return yaml.safe_load((ASSETS / "quoted.yaml").read_bytes())
