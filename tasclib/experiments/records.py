"""Run records: one JSON file per run, with its per-image scores beside it. docs/formats.md has the format."""

import io
import json
import re
import time
import zipfile
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from tasclib.config import Config
from tasclib.data.benchmarks import BENCHMARKS
from tasclib.errors import InputError
from tasclib.experiments.identity import CurrentSources, Run, Sources, compute_run_key, get_source_names
from tasclib.experiments.results import ALIAS_SEPARATOR, Results
from tasclib.settings import format_1
from tasclib.settings.methods import is_method_file
from tasclib.utils.storage import (
    compute_digest,
    list_complete_files,
    resolve_user_path,
    translate_write_errors,
    write_bytes,
    write_json,
)

FORMAT = 2
_READABLE_FORMATS = (1, FORMAT)
_HASH_LENGTH = 12  # in file names


@dataclass(frozen=True, repr=False)
class Record:
    """One run's result. `content` is the JSON as it was stored."""

    path: Path
    content: dict[str, Any]

    @cached_property
    def config(self) -> Config:
        """The run's settings, with aliases in place of paths."""
        values = self.content["config"]
        if values.get("precision") == "auto" and self.arithmetic == "int8":  # as earlier releases could resolve it
            values = values | {"precision": "int8"}
        training_set = self.content.get("training_set", values["dataset"].split(ALIAS_SEPARATOR)[0])
        if self.content["format"] == 1:
            split = BENCHMARKS[values["dataset"]].get_split(values["scenario"], values["class_order"])
            values, file_defaults = format_1.migrate_settings(values)
            return Config.from_dict(values, len(split.source), file_defaults, training_set)
        return Config.from_dict(values, self.content["classes"], self.content["file_defaults"], training_set)

    @property
    def arithmetic(self) -> str:
        """The encoder's arithmetic in this run: "float32", "bfloat16" or "int8"."""
        return self.content.get("device", "").rpartition("/")[2]

    @property
    def sources(self) -> Sources | None:
        """The digests behind `inputs`. Format 1 does not store them."""
        return Sources(**self.content["sources"]) if "sources" in self.content else None

    @cached_property
    def key(self) -> str:
        """The key of the run that made this record."""
        return compute_run_key(self.content["inputs"], self.config)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics: percentages, except for counts of classes."""
        return self.content["metrics"]

    @property
    def info(self) -> dict[str, Any]:
        """The method's `Model.info`."""
        return self.content["info"]

    def load_scores(self) -> dict[str, np.ndarray] | None:
        """Load the per-image arrays and loss curves. Return None if their file is absent or damaged."""
        try:
            with np.load(self.path.with_suffix(".npz")) as file:
                return dict(file)
        except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile:
            return None


def get_record_path(results: Path, portable: Config) -> Path:
    """Return a run's record file under the directory `results`. Changed settings add a digest to its name."""
    directory = results / "records" / _escape_name(portable.dataset) / _escape_name(portable.method) / portable.preset
    name = "-".join(
        [
            _escape_name(portable.scenario),
            _escape_name(portable.source),
            _escape_name(portable.target),
            str(portable.seed),
        ]
    )
    if changed := portable.get_changed_settings():
        return directory / "variants" / f"{name}-{compute_digest(changed)[:_HASH_LENGTH]}.json"
    return directory / f"{name}.json"


def _escape_name(name: str) -> str:
    """Return a file name for `name`. If escaping could make two names collide, a digest is appended."""
    escaped = re.sub(r"[^\w~]", "_", name)
    is_distinct = escaped == name or re.fullmatch(r"\d+/\d+/\d+|[\w~]+\.py", name)
    return escaped if is_distinct else f"{escaped}_{compute_digest(name)[: _HASH_LENGTH // 2]}"


def get_model_directory(results: Path, portable: Config) -> Path:
    """Return the directory of the model that a run trained from pixels."""
    return results / "models" / get_record_path(results, portable).relative_to(results / "records").with_suffix("")


def read_record(path: Path) -> Record:
    """Read a record of any released format."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a run record ({error}). Move it away, and run again.") from error
    if version not in _READABLE_FORMATS:
        raise InputError(f"{path} has record format {version}; this release reads formats 1 to {FORMAT}")
    return Record(path, content)


def read_records(results: str | Path) -> list[Record]:
    """Read every record in the directory `results`, stale ones included."""
    return [read_record(path) for path in list_complete_files(resolve_user_path(results) / "records", "**/*.json")]


def _get_superseded_directory(results: Path, key: str) -> Path:
    return results / "superseded" / key[:_HASH_LENGTH]


def find_record(results: Results, run: Run) -> Record | None:
    """Return the record of `run`, if there is one. A superseded record counts again once its edit is reverted."""
    relative_path = get_record_path(Path(), run.portable)
    superseded = [_get_superseded_directory(root, key) for root in results.directories for key in run.accepted_keys]
    paths = (directory / relative_path for directory in (*results.directories, *superseded))
    records = (read_record(path) for path in paths if path.exists())
    return next((record for record in records if record.key in run.accepted_keys), None)


def write_record(results: Path, run: Run, body: dict[str, Any], scores: dict[str, Any]) -> Record:
    """Write the record of `run` under the directory `results`, superseding any that has another key.

    `body` has the JSON's further entries, and `scores` the arrays of the .npz. The JSON is written last, so a record
    that exists is complete.
    """
    path = get_record_path(results, run.portable)
    supersede_other_record(results, run)
    archive = io.BytesIO()
    np.savez_compressed(archive, **scores)
    write_bytes(path.with_suffix(".npz"), archive.getvalue())
    content = {
        "format": FORMAT,
        "config": run.portable.to_dict(),
        "classes": run.portable.class_count,
        "training_set": run.portable.training_set,
        "file_defaults": run.portable.get_file_defaults(),
        "inputs": compute_digest(*run.sources),
        "sources": run.sources._asdict(),
        "time": round(time.time(), 3),
        **body,
    }
    write_json(path, content)
    return Record(path, content)


def supersede_other_record(results: Path, run: Run) -> None:
    """Supersede the record at the path of `run`, if it has another key."""
    path = get_record_path(results, run.portable)
    if path.exists() and read_record(path).key != run.key:
        supersede_record(path, results)


def supersede_record(path: Path, results_directory: Path) -> None:
    """Move the record at `path`, with its scores and its model, to `superseded/KEY/` in `results_directory`."""
    directory = _get_superseded_directory(results_directory, read_record(path).key)
    record_path = path.relative_to(results_directory)
    model_path = Path("models", *record_path.with_suffix("").parts[1:])
    numbered_directories = (directory.with_name(f"{directory.name}-{number}") for number in count(2))
    while (directory / record_path).exists():
        directory = next(numbered_directories)
    for relative_path in (model_path, record_path.with_suffix(".npz"), record_path):
        if (results_directory / relative_path).exists():
            with translate_write_errors((directory / relative_path).parent):
                (results_directory / relative_path).replace(directory / relative_path)


def split_by_freshness(results: Results) -> tuple[list[Record], list[Record]]:
    """Return the current records, one for each run, and the stale ones.

    A record is current if the present data, weights and code would make it again. Where a data set, a weights file or
    a method file is unavailable, its newest record stands for it.
    """
    current: dict[frozenset[tuple[str, Any]], Record] = {}
    stale = []
    for selected_results in (results, *results.others):
        current_records, stale_records = _split_directories(selected_results)
        stale += stale_records
        run_records = {
            frozenset(record.config.get_explicit_settings().items()): record for record in current_records[::-1]
        }
        for settings, record in reversed(run_records.items()):
            if current.setdefault(settings, record).key != record.key:
                raise InputError(
                    f"{current[settings].path} and {record.path} have the same settings, but different data, weights "
                    "or code. Read these results directories separately, or rename one of the two files or data sets."
                )
    return list(current.values()), stale


def _split_directories(results: Results) -> tuple[list[Record], list[Record]]:
    """Split the records in `results.directories`. Superseded records are included only if they are current."""
    records = [record for directory in results.directories for record in read_records(directory)]
    superseded = [
        record for root in results.directories for path in root.glob("superseded/*") for record in read_records(path)
    ]
    newest: dict[object, Any] = {}
    for record in sorted(records, key=_get_write_order):
        names = get_source_names(record.config)
        newest |= {names: record.content["inputs"], **dict(zip(names, record.sources or ()))}
    current_sources = CurrentSources(results)

    def is_current(record: Record) -> bool:
        names, inputs = get_source_names(record.config), record.content["inputs"]
        data, weights, versions = current_sources.read(record.config)
        data, weights = data or newest.get(names[0]), weights or newest.get(names[1])
        versions = versions or [newest.get(names[2])]
        if data and weights and versions[0]:
            return any(inputs == compute_digest(data, weights, version) for version in versions)
        # Only a record of format 1 gets here. It stores `inputs` without `sources`, and had version 1.
        return (is_method_file(record.config.method) or versions == [1]) and inputs == newest.get(names)

    current: list[Record] = []
    stale: list[Record] = []
    for record in records:
        (current if is_current(record) else stale).append(record)
    return current + [*filter(is_current, superseded)], stale


def _get_write_order(record: Record) -> tuple[int, float]:
    return record.content["format"], record.content.get("time") or record.path.stat().st_mtime
