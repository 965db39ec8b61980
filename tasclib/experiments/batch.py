"""Execute runs in this process, for the batch notebook and the table notebooks."""

import traceback
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tasclib.config import Config
from tasclib.data.datasets import read_catalogue
from tasclib.errors import InputError
from tasclib.experiments import status
from tasclib.experiments.identity import identify_run, resolve_config
from tasclib.experiments.plan import plan_sweep
from tasclib.experiments.records import Record, find_record
from tasclib.experiments.results import Results
from tasclib.utils import progress
from tasclib.utils.storage import acquire_file_lock


class Outcome(NamedTuple):
    """A run's record, or the exception that it raised."""

    config: Config
    record: Record | None = None
    error: Exception | None = None


def describe_error(error: Exception) -> str:
    """Return the message of an `InputError`, or else the exception with the file and line that raised it."""
    if isinstance(error, InputError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def run_once(config: Config, results: Results) -> Record:
    """Return the run's stored record if it is current, and otherwise execute the run."""
    config = resolve_config(config)
    catalogue = read_catalogue(config.dataset, (config.source, config.target))
    run = identify_run(config, results, catalogue)
    with acquire_file_lock(status.get_lock_path(results, run)):  # another sweep may be computing the same run
        if record := find_record(results, run):
            return record
        from tasclib.experiments.evaluation import execute_run  # imports torch

        status.clear_failure(results, run)
        try:
            return execute_run(run, results, catalogue)
        except Exception as error:
            status.write_failure(results, run, describe_error(error))
            traceback.clear_frames(error.__traceback__)  # a batch retains the exception, but not its tensors
            raise


def try_run(config: Config, results: Results) -> Outcome:
    """Call `run_once`, and print the score or the error. An exception is returned, so that it stops no other run."""
    try:
        record = run_once(config, results)
    except Exception as error:
        print(f"{config}: {describe_error(error)}", flush=True)
        return Outcome(config, error=error)
    print(f"{config}: score {record.metrics['score']:.1f}", flush=True)
    return Outcome(config, record)


def raise_failures(outcomes: Sequence[Outcome]) -> None:
    """Print the traceback of each failed run, and raise `RuntimeError` if there is any."""
    failures = [(config, error) for config, _, error in outcomes if error]
    for config, error in failures:
        print(f"{config}\n{''.join(traceback.format_exception(error))}")
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(outcomes)} runs failed, first: {describe_error(failures[0][1])}")


def run_all(configs: Iterable[Config], results: Results) -> None:
    """Execute every unfinished run, and raise `RuntimeError` at the end if any failed."""
    configs, outcomes = list(configs), []
    with progress.create_progress_bar("Runs", len(configs)) as bar:
        for config in configs:
            outcomes.append(try_run(config, results))
            bar.update()
    raise_failures(outcomes)


def complete_sweep(sweep: str, results: Results, **overrides: Any) -> None:
    """Print a sweep's plan, and execute its remaining runs. Overrides that are None are ignored."""
    plan = plan_sweep(sweep, results, {name: value for name, value in overrides.items() if value is not None})
    print(f"{sweep}: {plan}")
    run_all((run.config for run in plan.todo), results)
