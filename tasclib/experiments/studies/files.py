"""Store a study's rows, in one CSV file for each data set and encoder. Nothing here imports torch."""

from pathlib import Path

import pandas as pd

from tasclib.data.benchmarks import SUITE
from tasclib.experiments.results import Results
from tasclib.settings.code_version import get_code_version
from tasclib.settings.plus import PLUS_TRAINING_SETS
from tasclib.utils.storage import list_complete_files, write_text

FORMAT = 1
DATASETS = {"shapes": PLUS_TRAINING_SETS, "review": SUITE}
VERSIONS = {"shapes": 1, "review": 1}  # raise one when its study, or the learning from corrections, changes


def _get_versions(study: str) -> dict[str, str]:
    """Return the column values with which a file of `study` is current. An edit of TASC+ changes the last."""
    method_version = get_code_version("tasc_plus", "fast")
    return {"format": str(FORMAT), "study_version": str(VERSIONS[study]), "method_version": str(method_version)}


def _read_current_rows(path: Path, versions: dict[str, str]) -> pd.DataFrame | None:
    """Read the rows of `path`, or return None if it is absent or has other `versions`."""
    if not path.exists():
        return None
    rows = pd.read_csv(path, dtype=dict.fromkeys(versions, str))
    is_current = all(rows[name].eq(value).all() for name, value in versions.items())
    return rows.drop(columns=list(versions)) if is_current else None


def _get_part_path(directory: Path, study: str, dataset: str, model: str) -> Path:
    return directory / "studies" / study / f"{dataset}-{model}.csv"


def is_part_complete(results: Results, study: str, dataset: str, model: str) -> bool:
    """Return whether `results` has current rows of `study` for `dataset` and `model`."""
    paths = (_get_part_path(directory, study, dataset, model) for directory in results.directories)
    return any(_read_current_rows(path, _get_versions(study)) is not None for path in paths)


def write_study_part(results: Results, study: str, dataset: str, model: str, rows: pd.DataFrame) -> None:
    """Write the `rows` of one data set and model, with the present versions."""
    text = rows.round(2).assign(**_get_versions(study)).to_csv(index=False, lineterminator="\n")
    write_text(_get_part_path(results.directory, study, dataset, model), text)


def read_study(results: Results, study: str) -> dict[str, pd.DataFrame]:
    """Read the current rows of each encoder that has every data set of `study`, keyed by the encoder's title."""
    parts: dict[str, pd.DataFrame] = {}
    versions = _get_versions(study)
    for directory in results.directories:
        for path in list_complete_files(directory / "studies" / study, "*.csv"):
            if (rows := _read_current_rows(path, versions)) is not None:
                parts.setdefault(path.name, rows)
    if not parts:
        return {}
    by_encoder = pd.concat([parts[name] for name in sorted(parts)], ignore_index=True).groupby("encoder")
    return {str(encoder): rows for encoder, rows in by_encoder if set(rows.dataset) == set(DATASETS[study])}
