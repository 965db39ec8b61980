"""Average a metric over tasks and seeds. The notebooks' tables and `tasc compare` all use `aggregate`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from tasclib.data.benchmarks import BENCHMARKS, SAMPLES
from tasclib.errors import InputError

TASK_COLUMNS = ["dataset", "scenario", "source", "target", "class_order"]
WEIGHTING = "Each data set has the same weight in a mean, which its tasks share equally."
_STATISTICS = ["mean", "sd", "seeds", "tasks", "expected_tasks"]

type Task = tuple[Any, ...]  # the values of TASK_COLUMNS


def list_tasks(
    datasets: str | Iterable[str], scenarios: str | Iterable[str] | None = None, class_orders: Iterable[int] = (0,)
) -> pd.DataFrame:
    """List the tasks of published benchmarks or bundled samples, with a column for each of `TASK_COLUMNS`.

    Every pair of domains is included, and by default every scenario.
    """
    benchmarks = BENCHMARKS | SAMPLES
    scenarios = [scenarios] if isinstance(scenarios, str) else scenarios
    rows = [
        (dataset, scenario, *pair, class_order)
        for dataset in ([datasets] if isinstance(datasets, str) else datasets)
        for class_order in class_orders
        for scenario in scenarios or benchmarks[dataset].scenarios
        for pair in benchmarks[dataset].get_tasks()
    ]
    return pd.DataFrame(rows, columns=TASK_COLUMNS)


def aggregate(runs: pd.DataFrame, by: Sequence[str], metric: str, tasks: pd.DataFrame | None = None) -> pd.DataFrame:
    """Average `metric` over the tasks for each seed, and then over the seeds.

    Each data set has the same weight. A seed counts only if it has every task, so no mean covers a subset of them.

    Parameters
    ----------
    runs : rows of `load_results`, with at most one for each group, task and seed.
    by : the columns that define the groups.
    metric : the column to average. A run that lacks it counts as not run.
    tasks : the tasks to average over, in `TASK_COLUMNS`. The default is those that each group has.

    Returns
    -------
    A frame indexed by `by`, with the `mean`, its `sd` over the complete seeds, the number of those `seeds`, the number
    of `tasks` that have any run, and the number of `expected_tasks`.
    """
    requested_tasks = None if tasks is None else set(_zip_columns(tasks, TASK_COLUMNS))
    groups: dict[tuple[Any, ...], dict[int, dict[Task, float]]] = defaultdict(lambda: defaultdict(dict))
    columns = (by, TASK_COLUMNS, ["seed", metric]) if metric in runs else ()
    for label, task, (seed, value) in zip(*(_zip_columns(runs, names) for names in columns)):
        if (requested_tasks is None or task in requested_tasks) and not pd.isna(value):
            if task in groups[label][seed]:
                raise InputError(
                    f"Several runs of {dict(zip(by, label))} have task={task} and seed={seed}, and a mean would mix "
                    "them. Select runs that differ only in the settings that they are grouped by."
                )
            groups[label][seed][task] = value
    rows = [(*label, *_compute_statistics(seeds, requested_tasks)) for label, seeds in groups.items()]
    return pd.DataFrame(rows, columns=[*range(len(by)), *_STATISTICS]).set_index([*range(len(by))]).rename_axis(by)


def _zip_columns(frame: pd.DataFrame, names: Sequence[str]) -> Iterable[tuple[Any, ...]]:
    return zip(*(frame[name].tolist() for name in names))


def _compute_statistics(
    seeds: Mapping[int, Mapping[Task, float]], requested_tasks: set[Task] | None
) -> tuple[float, ...]:
    """Compute `_STATISTICS` from each seed's value for each task."""
    run_tasks = set().union(*seeds.values())
    expected_count = len(requested_tasks or run_tasks)
    complete = [runs for runs in seeds.values() if len(runs) == expected_count]
    if not complete:
        return math.nan, math.nan, 0, len(run_tasks), expected_count
    means = [fmean(runs.values(), compute_task_weights(list(runs))) for runs in complete]
    sd = float(np.std(means, ddof=1)) if len(means) > 1 else math.nan
    return fmean(means), sd, len(means), len(run_tasks), expected_count


def compute_task_weights(tasks: Sequence[Task]) -> list[float]:
    """Compute a weight for each of `tasks`. The weights of each data set have the same sum."""
    task_counts = Counter(task[0] for task in tasks)
    return [max(task_counts.values()) / task_counts[task[0]] for task in tasks]
