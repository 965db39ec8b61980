"""The commands that run, inspect and merge sweeps."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tasclib.cli.research import update_tables
from tasclib.cli.values import Pairs, PositiveInt, ResultsDirectory, SettingPairs, UserPath, parse_settings
from tasclib.errors import InputError

if TYPE_CHECKING:
    from tasclib.experiments.identity import Run
    from tasclib.experiments.records import Record
    from tasclib.experiments.results import Results


def run_sweep(
    sweep: str,
    /,
    *,
    parameter: SettingPairs = (),
    dry_run: bool = False,
    workers: PositiveInt | None = None,
    timeout: PositiveInt | None = None,
    no_tables: bool = False,
    slurm: bool = False,
    slurm_option: Annotated[Pairs, Parameter(allow_leading_hyphen=True)] = (),
    results_dir: ResultsDirectory = None,
) -> int:
    """Run a grid through papermill, skipping finished runs, then rebuild the tables.

    Parameters
    ----------
    sweep
        A named sweep, such as suite, table_1, ablations, sensitivity or all, or a YAML file.
    parameter
        Replace a value in the grid. VALUE may be a list, as [0,1]. May be repeated.
    dry_run
        Check the grid and the options, and summarise the remaining runs.
    workers
        The number of concurrent jobs. By default up to 4 on the CPU or on each GPU, and 1 for long runs.
    timeout
        The time limit of each job, in seconds.
    no_tables
        Don't rebuild the tables at the end.
    slurm
        Submit the jobs as Slurm arrays, and wait.
    slurm_option
        A Slurm option, such as `partition gpu` or `gpus_per_node 1`. May be repeated.
    """
    from tasclib.experiments import status
    from tasclib.experiments.estimate import summarise_plan
    from tasclib.experiments.plan import plan_sweep
    from tasclib.experiments.records import find_record
    from tasclib.experiments.results import Results

    slurm_options = _parse_slurm_options(slurm, slurm_option, workers)
    results, start_time = Results.for_command(results_dir), time.monotonic()
    plan = plan_sweep(sweep, results, parse_settings(parameter))
    print(plan, flush=True)
    if dry_run:
        if plan.todo:
            print(summarise_plan(plan, results))
        return 0
    if plan.todo:
        _run_jobs(plan.todo, sweep, results, workers, timeout, slurm_options)
    runs = plan.todo + plan.finished
    records = {run.key: record for run in runs if (record := find_record(results, run))}
    if failed_runs := [run for run in runs if run.key not in records]:
        print(status.format_failures(results, failed_runs), flush=True)
    if records:
        if not no_tables:
            update_tables(results.directory)
        _print_comparison(list(records.values()))
    print(
        f"{len(plan.todo) - len(failed_runs)} runs done, {len(plan.finished)} finished before, "
        f"{len(failed_runs)} failed, in {time.monotonic() - start_time:.0f} s"
    )
    return 1 if failed_runs else 0


def _parse_slurm_options(slurm: bool, pairs: Pairs, worker_count: int | None) -> dict[str, Any] | None:
    """Return submitit's parameters, or None for a local sweep."""
    if not (slurm or pairs):
        return None
    from tasclib.experiments.slurm_options import parse_slurm_options

    options = parse_slurm_options(pairs)
    if not slurm:
        raise InputError("--slurm-option requires --slurm")
    if worker_count and "array_parallelism" in options:
        raise InputError("Give --workers or --slurm-option array_parallelism, but not both")
    return options


def _run_jobs(
    runs: list[Run],
    sweep_name: str,
    results: Results,
    worker_count: int | None,
    timeout: int | None,
    slurm_options: Mapping[str, Any] | None,
) -> None:
    from tasclib.experiments import status, sweep

    for run in runs:
        status.clear_failure(results, run)
    if slurm_options is None:
        environments = sweep.make_worker_environments(runs, worker_count)
        print(sweep.describe_workers(runs, len(environments)), flush=True)
        jobs = sweep.make_jobs(runs, sweep_name, results, len(environments), timeout)
        sweep.run_locally(jobs, environments)
    else:
        from tasclib.experiments.slurm import run_on_slurm

        jobs = sweep.make_jobs(runs, sweep_name, results, worker_count or 1, timeout)
        run_on_slurm(jobs, worker_count, slurm_options)
    print(f"Executed notebooks: {jobs[0].output_path.parent}")


def _print_comparison(records: list[Record]) -> None:
    from tasclib.reports.comparison import compare_sweep

    try:
        print(f"\n{compare_sweep(records)}\n")
    except InputError as error:
        print(f"\nThis sweep makes no single comparison. {error} See `tasc compare --help`.\n")


def show_status(
    sweep: str,
    /,
    *,
    parameter: SettingPairs = (),
    list_remaining: Annotated[bool, Parameter(name="--list")] = False,
    results_dir: ResultsDirectory = None,
) -> None:
    """Show which runs of a sweep are finished, running, failed and left.

    Parameters
    ----------
    sweep
        A named sweep or a YAML file, as given to `tasc sweep`.
    parameter
        The same replacements as were given to `tasc sweep`.
    list_remaining
        Also print the settings of each run that is left.
    """
    from tasclib.experiments.plan import plan_sweep
    from tasclib.experiments.results import Results
    from tasclib.experiments.status import format_status

    results = Results.for_command(results_dir)
    print(format_status(plan_sweep(sweep, results, parse_settings(parameter)), results, list_remaining))


def merge_directory(source: UserPath, /, *, results_dir: ResultsDirectory = None) -> None:
    """Copy the current records of another machine's results directory into this one.

    Parameters
    ----------
    source
        A copy of the other results directory. It is not changed.
    """
    from tasclib.experiments.merge import merge_results
    from tasclib.experiments.results import Results

    results = Results.for_command(results_dir)
    counts = merge_results(source, results)
    print(
        f"Copied {counts['copied']} records and {counts['studies']} study files to {results.directory}. "
        f"{counts['present']} records were present already."
    )
    if counts["stale"]:
        print(f"Skipped {counts['stale']} stale records, whose code, data or weights differ from the current ones.")
