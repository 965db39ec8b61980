"""Copy another machine's results into a results directory. The source is only read."""

import shutil
from collections import Counter
from pathlib import Path

from tasclib.errors import InputError
from tasclib.experiments.records import Record, get_model_directory, read_record, split_by_freshness, supersede_record
from tasclib.experiments.results import LOCAL, Results
from tasclib.utils.storage import atomic_write, list_complete_files


def merge_results(source: Path, results: Results) -> Counter[str]:
    """Copy the current records of `source` and of its `local/`, with their scores and models, and its studies.

    A record is current by the same rule as in the tables, with this machine's code and data. Returns the number of
    records that were "copied", "present" already or "stale", and of "studies" files copied.
    """
    source = source.resolve()
    candidates = (source, source / LOCAL)
    directories = [path for path in candidates if (path / "records").is_dir() or (path / "studies").is_dir()]
    if not directories:
        raise InputError(f"{source} is not a results directory: it contains no records/")
    if results.directory in directories:
        raise InputError(f"{source} contains the destination itself. Set another one with --results-dir.")
    counts: Counter[str] = Counter()
    for directory in directories:
        _, stale = split_by_freshness(Results(directory, published=results.directories[0]))
        stale_paths = {record.path for record in stale}
        for path in list_complete_files(directory / "records", "**/*.json"):
            counts["stale" if path in stale_paths else _merge_record(read_record(path), directory, results)] += 1
        for path in list_complete_files(directory / "studies", "*/*.csv"):
            relative_path = path.relative_to(directory)
            if not any((destination / relative_path).exists() for destination in results.directories):
                _copy_file(path, results.directory / relative_path)
                counts["studies"] += 1
    return counts


def _merge_record(record: Record, source: Path, results: Results) -> str:
    """Copy one current record unless its run has one here. The JSON file goes last, so a killed merge can resume."""
    relative_path = record.path.relative_to(source)
    existing_paths = [path for directory in results.directories if (path := directory / relative_path).exists()]
    if any(read_record(path).key == record.key for path in existing_paths):
        return "present"
    destination = results.directory / relative_path
    if destination.exists():
        supersede_record(destination, results.directory)
    model_files = list_complete_files(get_model_directory(source, record.config), "**/*")
    for path in [*model_files, record.path.with_suffix(".npz"), record.path]:
        if path.is_file():
            _copy_file(path, results.directory / path.relative_to(source))
    return "copied"


def _copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as temporary_path:
        shutil.copy2(source, temporary_path)
