"""Create and save figures, and draw the plots that several notebooks share."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tasclib.experiments.results import Results
from tasclib.scores.mixture import Mixture, compute_log_density
from tasclib.utils.storage import write_bytes

BLUE, ORANGE, GREEN, RED, GREY = (sns.color_palette("deep")[index] for index in (0, 1, 2, 3, 7))
ROLES = {"shared": BLUE, "source-private": GREEN, "target-private": ORANGE}
_REPRODUCIBLE_METADATA = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
_MIN_LINK_COSINE, _MIN_LINK_STRENGTH = 0.84, 0.1  # a link's strength is 0 at this cosine of CLIP's text embeddings


class Figure(matplotlib.figure.Figure):
    """A figure that Jupyter displays without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        return self.encode("png", dpi=90)

    def encode(self, file_format: str, dpi: int = 110) -> bytes:
        """Render a "png", "pdf" or "svg" file, without timestamps."""
        content = io.BytesIO()
        self.savefig(content, format=file_format, dpi=dpi, metadata=_REPRODUCIBLE_METADATA[file_format])
        return content.getvalue()

    def write(self, path: Path) -> None:
        """Write the figure in the format of the suffix of `path`."""
        write_bytes(path, self.encode(path.suffix[1:].lower()))


def escape_mathtext(text: str) -> str:
    """Escape a user's text, so that matplotlib does not parse it as mathematics."""
    return text.replace("$", r"\$")


def create_figure(width: float, height: float, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """Create a figure of this size in inches, and its `columns` axes. `options` are passed to `subplots`."""
    figure = Figure((width, height), layout="constrained")
    with sns.axes_style("whitegrid"):
        return figure, figure.subplots(1, columns, **options)


def save_figure(results: Results, name: str, figure: Figure | None) -> Any:
    """Write `figure` to `figures/<name>` in `results` as PNG and PDF, and return the PNG for display.

    If `figure` is None, as it has no current runs, delete the earlier files and return a message.
    """
    from IPython.display import Image  # slow to import, and the commands don't need it

    png_path, pdf_path = (results.directory / "figures" / f"{name}.{suffix}" for suffix in ("png", "pdf"))
    if figure is None:
        png_path.unlink(missing_ok=True)
        pdf_path.unlink(missing_ok=True)
        return f"{name}: not run"
    write_bytes(png_path, png := figure.encode("png"))
    figure.set_layout_engine(None)  # the layout is solved, and solving it takes most of the time
    figure.write(pdf_path)
    return Image(png)


def plot_training_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """Plot each term of the loss in `history` by step, with its running mean."""
    panel_count = max(1, len(history))
    figure, axes = create_figure(3 * panel_count, 2.7, panel_count, squeeze=False)
    for axis, (name, values) in zip(axes[0], history.items()):
        losses = pd.Series(values)
        axis.plot(losses, color=BLUE, alpha=0.25, linewidth=0.6)
        axis.plot(losses.rolling(max(1, len(losses) // 20), min_periods=1, center=True).mean(), color=BLUE)
        axis.set(title=escape_mathtext(name), xlabel="step")
    return figure


def _draw_threshold(axis: Axes, threshold: float | None) -> None:
    if threshold is not None and np.isfinite(threshold):
        axis.axvline(threshold, color=RED, linestyle="--", label="threshold")
    axis.legend()


def draw_histograms(
    axis: Axes, scores: np.ndarray, groups: Mapping[str, np.ndarray], shares: Sequence[float] | None
) -> None:
    """Draw overlapping histograms of two groups of images.

    Parameters
    ----------
    scores : [N].
    groups : a boolean mask [N] for each label.
    shares : each group's share of the area of a density, or None to draw counts.
    """
    bins = np.histogram_bin_edges(scores, 40)
    for index, ((label, mask), color) in enumerate(zip(groups.items(), (BLUE, ORANGE))):
        if mask.any():
            weight = shares[index] / mask.sum() / (bins[1] - bins[0]) if shares else 1
            style = {"color": color, "alpha": 0.45, "linewidth": 0, "label": label}
            sns.histplot(x=scores[mask], weights=np.full(mask.sum(), weight), bins=list(bins), ax=axis, **style)
    axis.set(xlabel="score", ylabel="density" if shares else "images")


def plot_score_histogram(scores: np.ndarray, rejected: np.ndarray, threshold: float | None) -> Figure:
    """Plot the `scores` [N] of the accepted and the `rejected` [N] images, and `threshold` if there is one."""
    figure, axis = create_figure(7, 3)
    draw_histograms(axis, scores, {"accepted": ~rejected, "rejected": rejected}, None)
    _draw_threshold(axis, threshold)
    return figure


def plot_mixture_fit(scores: Mapping[str, np.ndarray], title: str = "") -> Figure:
    """Plot Figure A1 from `Record.load_scores()`: the mixture as fitted, and at equal weights.

    For a method without a mixture, plot the histogram of its score.
    """
    values, is_known = scores["score"], scores["truth"] < scores["classes"]
    if "mixture" not in scores:
        return plot_score_histogram(values, scores["rejected"], None)
    mixture = Mixture(*scores["mixture"])
    figure, axes = create_figure(10, 3.4, 2)
    x = np.linspace(values.min(), values.max(), 300)
    known_density = np.exp(compute_log_density(x, mixture.known_mean, mixture.known_std))
    unknown_density = np.exp(compute_log_density(x, mixture.unknown_mean, mixture.unknown_std))
    panels = (
        ("(a) As fitted (Eq. 21)", float(is_known.mean()), mixture.known_weight, None),
        ("(b) At equal weights (Eq. 24)", 0.5, 0.5, mixture.threshold),
    )
    for axis, (heading, known_share, known_weight, threshold) in zip(axes, panels):
        groups = {"truly known": is_known, "truly unknown": ~is_known}
        draw_histograms(axis, values, groups, (known_share, 1 - known_share))
        axis.plot(x, known_weight * known_density, color=BLUE, label="known component")
        axis.plot(x, (1 - known_weight) * unknown_density, color=ORANGE, label="unknown component")
        axis.set(title=heading, xlabel="UniMS")
        _draw_threshold(axis, threshold)
    figure.suptitle(title)
    return figure


def plot_name_links(scores: Mapping[str, np.ndarray], title: str = "") -> Figure:
    """Plot Figure A2 from `Record.load_scores()`: source names, centres and true names, linked by their cosine."""
    names, similarity = scores["names"], scores["similarity"].astype(float)
    source_classes, target_classes = np.arange(int(scores["classes"])), np.unique(scores["truth"])
    centres = np.unique(scores["concept"][scores["concept"] >= 0])
    centres = centres[np.argsort(similarity[:, centres].argmax(0), kind="stable")]
    columns = {
        "source classes": names[source_classes],
        "centres found": scores["concepts"][centres],
        "true target classes": names[target_classes],
    }
    figure, axis = create_figure(9, 1.3 + 0.23 * max(map(len, columns.values())))
    heights = [np.linspace(1, 0, len(words)) for words in columns.values()]
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for x, (heading, words) in enumerate(columns.items()):
        axis.text(x, 1.06, heading, ha="center", weight="bold")
        for word, y in zip(words, heights[x]):
            color = ORANGE if word not in names[source_classes] else BLUE if word in names[target_classes] else GREEN
            axis.text(x, y, str(word), ha="center", va="center", color=color, bbox=box, parse_math=False)
    for x, classes, (class_x, centre_x) in ((0, source_classes, (0.22, 0.72)), (2, target_classes, (1.78, 1.28))):
        strength = np.clip((similarity[classes][:, centres] - _MIN_LINK_COSINE) / (1 - _MIN_LINK_COSINE), 0, 1)
        pairs = np.argwhere(strength > _MIN_LINK_STRENGTH)
        if len(pairs):
            lines = [[(class_x, heights[x][row]), (centre_x, heights[1][centre])] for row, centre in pairs]
            weights = strength[tuple(pairs.T)]
            axis.add_collection(LineCollection(lines, colors="0.2", alpha=weights**1.5, linewidths=0.3 + 1.7 * weights))
    axis.set(xlim=(-0.3, 2.3), ylim=(-0.03, 1.1))
    axis.set_axis_off()
    figure.suptitle(title, fontsize=10)
    figure.supxlabel(
        "Blue: shared. Green: source-private. Orange: not a source class. Darker lines: more similar text.", fontsize=9
    )
    return figure
