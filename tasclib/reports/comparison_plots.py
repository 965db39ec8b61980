"""Plot a comparison as a heat map or as curves."""

import textwrap

import numpy as np
import pandas as pd
import seaborn as sns

from tasclib.reports.plots import Figure, create_figure, escape_mathtext

_CHARACTERS_PER_INCH = 15  # of a caption
_LOG_SCALE_RATIO = 50  # an axis whose largest value is this many times its smallest is logarithmic


def _add_caption(figure: Figure, caption: str) -> Figure:
    width = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    figure.supxlabel(textwrap.fill(caption, width), fontsize=8, parse_math=False)
    return figure


def plot_heatmap(values: pd.DataFrame, label: str, caption: str, is_difference: bool) -> Figure:
    """Plot `values` as an annotated heat map, whose colours diverge at zero if `is_difference`."""
    figure, axis = create_figure(max(6.0, 3 + 0.9 * values.shape[1]), 2.2 + 0.4 * len(values))
    limit = values.abs().max(axis=None) or 1
    color_options = {"cmap": "vlag_r", "vmin": -limit, "vmax": limit} if is_difference else {"cmap": "viridis"}
    escaped = values.rename(index=escape_mathtext, columns=escape_mathtext)
    sns.heatmap(
        escaped, annot=True, fmt="+.1f" if is_difference else ".1f", cbar_kws={"label": label}, ax=axis, **color_options
    )
    axis.tick_params("y", labelrotation=0)
    axis.grid(False)
    return _add_caption(figure, caption)


def plot_curves(values: pd.DataFrame, low: pd.DataFrame, high: pd.DataFrame, label: str, caption: str) -> Figure:
    """Plot a curve for each column of `values`, along its index, with error bars from `low` to `high`."""
    figure, axis = create_figure(7, 4.4)
    numbers = pd.to_numeric(values.index, errors="coerce").to_numpy(float)
    is_numeric = not np.isnan(numbers).any()
    x = numbers if is_numeric else np.arange(len(values))
    for name in values:
        bars = np.nan_to_num(np.array([values[name] - low[name], high[name] - values[name]], float))
        style = "o-" if is_numeric else "o"
        axis.errorbar(x, values[name], bars, fmt=style, capsize=3, label=escape_mathtext(name))
    if is_numeric and 0 < _LOG_SCALE_RATIO * x.min() <= x.max():
        axis.set_xscale("log")
    axis.set_xticks(x, [escape_mathtext(name) for name in values.index], rotation=0 if is_numeric else 30)
    axis.set(xlabel=values.index.name, ylabel=label)
    if values.columns.name:
        axis.legend(title=values.columns.name)
    return _add_caption(figure, caption)
