"""Compute a comparison's paired differences from a reference, with confidence intervals."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tasclib.errors import InputError, format_truncated_list
from tasclib.reports import selection
from tasclib.reports.aggregation import TASK_COLUMNS, compute_task_weights

CONFIDENCE = 0.95


def resolve_reference(runs: pd.DataFrame, axes: list[str], against: Any) -> dict[str, Any]:
    """Return the settings of the reference cells. `against` is a value on an axis, "NAME=VALUE,..." or a mapping."""
    if isinstance(against, str) and against.partition("=")[0] in axes:
        against = dict(pair.partition("=")[::2] for pair in against.split(","))
    if not isinstance(against, Mapping):
        matching_axes = [name for name in axes if selection.match_value(runs[name], against).any()]
        if len(matching_axes) != 1:
            raise InputError(
                f"against={against} must be a value of exactly one of {format_truncated_list(axes)}. "
                "Give it as NAME=VALUE."
            )
        against = {matching_axes[0]: against}
    selection.check_names(against, axes)
    if task_axes := [name for name in against if name in TASK_COLUMNS]:
        raise InputError(f"Runs that differ in {task_axes[0]} are on different tasks, so they can't be paired")
    reference_runs = selection.apply_filters(runs, against)
    return {name: reference_runs[name].iloc[0] for name in against}


def compute_differences(runs: pd.DataFrame, axes: list[str], metric: str, reference: dict[str, Any]) -> pd.DataFrame:
    """Subtract from each run's `metric` that of the reference's run with the same task and seed.

    Returns a row for each cell, with its `axes`, `difference`, `low`, `high`, `p_value` and `is_reference`.
    """
    is_reference = (runs[list(reference)] == pd.Series(reference)).all(axis="columns")
    # A setting that the reference's method does not accept can't distinguish its runs.
    shared_axes = [name for name in axes if (runs[name][is_reference] != selection.NOT_APPLICABLE).any()]
    keys = [name for name in dict.fromkeys([*TASK_COLUMNS, "seed", *shared_axes]) if name not in reference]
    reference_runs = runs.loc[is_reference, [*keys, metric]].rename(columns={metric: "reference_value"})
    paired = runs.assign(is_reference=is_reference).merge(reference_runs, how="left", on=keys)
    paired["difference"] = paired[metric] - paired.reference_value
    cells = []
    for values, group in paired.groupby(axes, sort=False):
        by_task = group.groupby(TASK_COLUMNS).difference.mean()
        if len(by_task) > 1:  # the seeds of one task are no sample of other tasks
            mean, margin, p_value = compute_interval(
                by_task.to_numpy(), np.array(compute_task_weights(list(by_task.index)))
            )
        else:
            mean, margin, p_value = compute_interval(group.difference.to_numpy(), np.ones(len(group)))
        interval = {"difference": mean, "low": mean - margin, "high": mean + margin, "p_value": p_value}
        cells.append(dict(zip(axes, values)) | interval | {"is_reference": group.is_reference.all()})
    return pd.DataFrame(cells).astype(dict.fromkeys(axes, object))


def compute_interval(samples: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """Compute the weighted mean of `samples` [N], the margin of its t interval, and its two-sided p-value against 0.

    The sample size is Kish's effective one, so equal `weights` [N] give Student's interval. One sample has none.
    """
    from scipy import stats  # slow to import

    mean = float(np.average(samples, weights=weights))
    if len(samples) < 2:
        return mean, math.nan, math.nan
    degrees_of_freedom = weights.sum() ** 2 / (weights**2).sum() - 1
    standard_error = math.sqrt(np.average((samples - mean) ** 2, weights=weights) / degrees_of_freedom)
    p_value = 2 * stats.t.sf(abs(mean) / standard_error, degrees_of_freedom) if standard_error else float(mean == 0)
    return mean, stats.t.ppf((1 + CONFIDENCE) / 2, degrees_of_freedom) * standard_error, p_value
