"""The state of runs that have no record yet, shared between processes through files under `executed/`.

A run is running while a process holds its lock, so a killed process leaves no stale state. A failure is stored under
the run's key, so it no longer applies once the run's code or data have changed.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from tabulate import tabulate

from tasclib.errors import format_truncated_list
from tasclib.experiments.identity import Run
from tasclib.experiments.plan import Plan
from tasclib.experiments.records import get_record_path
from tasclib.experiments.results import Results
from tasclib.utils.storage import compute_digest, write_text

STATES = ("finished", "running", "failed", "left")
_MAX_LISTED_FAILURES = 3  # for each error


def get_lock_path(results: Results, run: Run) -> Path:
    """Return the lock file that a process holds while it computes `run`."""
    relative_path = get_record_path(results.directory, run.portable).relative_to(results.directory)
    return results.directory / "executed" / "locks" / compute_digest(relative_path.as_posix())


def is_running(results: Results, run: Run) -> bool:
    """Return whether any process is computing `run`."""
    if not (path := get_lock_path(results, run)).exists():
        return False
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


def _get_failure_path(results: Results, run: Run) -> Path:
    return results.directory / "executed" / "failures" / f"{run.key}.txt"


def write_failure(results: Results, run: Run, message: str) -> None:
    """Store why the latest attempt of `run` failed."""
    write_text(_get_failure_path(results, run), message)


def read_failure(results: Results, run: Run) -> str | None:
    """Return why the latest attempt of `run` failed, or None."""
    try:
        return _get_failure_path(results, run).read_text("utf-8")
    except FileNotFoundError:
        return None


def clear_failure(results: Results, run: Run) -> None:
    """Delete the stored failure of `run` before a new attempt."""
    _get_failure_path(results, run).unlink(missing_ok=True)


def format_failures(results: Results, runs: Sequence[Run]) -> str:
    """Format each distinct error of the failed `runs` once, followed by the runs that it affects."""
    runs_by_message = defaultdict(list)
    for run in runs:
        runs_by_message[read_failure(results, run) or "The run wrote no record."].append(run.config)
    return "\n".join(
        f"Failed: {message}\n  in {format_truncated_list(configs, _MAX_LISTED_FAILURES)}"
        for message, configs in runs_by_message.items()
    )


def group_by_state(plan: Plan, results: Results) -> dict[str, list[Run]]:
    """Return the runs of `plan` for each of `STATES`."""
    runs_by_state: dict[str, list[Run]] = {state: [] for state in STATES} | {"finished": plan.finished}
    for run in plan.todo:
        state = "running" if is_running(results, run) else "failed" if read_failure(results, run) else "left"
        runs_by_state[state].append(run)
    return runs_by_state


def format_status(plan: Plan, results: Results, list_remaining: bool = False) -> str:
    """Format the run counts by data set, method and state, the running runs and the errors."""
    runs_by_state = group_by_state(plan, results)
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for state, runs in runs_by_state.items():
        for run in runs:
            counts[run.portable.dataset, run.portable.method, run.portable.preset][state] += 1
    rows = [[*group, *(counts[group][state] for state in STATES)] for group in sorted(counts)]
    lines = [
        tabulate(rows, ["dataset", "method", "preset", *STATES], disable_numparse=[0, 1]),
        ", ".join(f"{len(runs)} {state}" for state, runs in runs_by_state.items()),
        *plan.format_skipped(),
        *(f"Running: {run.config}" for run in runs_by_state["running"]),
        format_failures(results, runs_by_state["failed"]),
        *(f"Left: {run.config}" for run in runs_by_state["left"] if list_remaining),
    ]
    return "\n".join(filter(None, lines))
