"""The paths of the files that notebooks 1 and 2 write under `stages/`. Nothing reads these files back."""

from pathlib import Path

from tasclib.experiments.identity import Run
from tasclib.experiments.records import get_record_path
from tasclib.experiments.results import Results


def get_stage_path(results: Results, run: Run, suffix: str) -> Path:
    """Return a path that is named after the run's record, and ends in `suffix`, such as "split.csv"."""
    record_path = get_record_path(results.directory, run.portable)
    dataset = record_path.relative_to(results.directory / "records").parts[0]
    return results.directory / "stages" / f"{dataset}-{run.portable.preset}-{record_path.stem}-{suffix}"
