"""Render a model's predictions as one HTML page that works offline and runs no script."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from tasclib.app.estimator import TASC
from tasclib.app.estimator.answers import NO_NAME
from tasclib.app.inputs.corrections import KEY_COLUMN
from tasclib.embeddings.images import embed_files
from tasclib.embeddings.relations import get_gloss
from tasclib.reports.thumbnails import THUMBNAIL_SIZE, make_thumbnail_urls
from tasclib.utils.templating import render_template

PREVIEW_COUNT, PAGE_SIZE, NEIGHBOUR_COUNT, BIN_COUNT = 8, 120, 2, 40
MAX_EMBEDDED_THUMBNAILS = 20_000  # images of lower doubt are displayed from their files


def render_report(model: TASC, predictions: pd.DataFrame, doubt: np.ndarray) -> str:
    """Return the report's HTML. `predictions` and `doubt` [N] are the results of `model.predict_with_doubt`."""
    is_readable = predictions.error == ""
    rows = predictions[is_readable].iloc[np.argsort(-doubt[is_readable], kind="stable")].reset_index(drop=True)
    neighbours = _find_nearest_sources(model, rows)
    rows = rows.assign(
        thumbnail=rows.index, file_name=[os.path.basename(str(path)) for path in rows.path], neighbours=neighbours
    )
    source_paths = list(dict.fromkeys(path for paths in neighbours for path in paths))
    by_score = rows.sort_values("score", ascending=False)
    accepted, rejected = by_score[~by_score.rejected], by_score[by_score.rejected].iloc[::-1]
    concepts = [_make_group(name or NO_NAME, members, get_gloss(name)) for name, members in rejected.groupby("concept")]
    errors = predictions[~is_readable]
    return render_template(
        "report.html",
        image_count=len(predictions),
        rejected_count=len(rejected),
        method=Path(model.fitted_.config.method).name,
        notices=model.notices_,
        absent_classes=[label for label in model.classes_.tolist() if not (accepted.label == label).any()],
        classes=[_make_group(name, members) for name, members in accepted.groupby(accepted.label.map(str))],
        concepts=sorted(concepts, key=lambda group: -len(group["members"])),
        histogram=_compute_histogram(rows, model.threshold_),
        cards=rows.to_dict("records"),
        page_size=PAGE_SIZE,
        image_urls=_make_image_urls(rows.path.tolist()),
        source_urls=make_thumbnail_urls(source_paths, THUMBNAIL_SIZE // 2),
        source_indices={path: index for index, path in enumerate(source_paths)},
        unreadable=model.unreadable_ | dict(zip(errors.path, errors.error)),
    )


def _make_group(name: str, rows: pd.DataFrame, gloss: str = "") -> dict[str, Any]:
    """Describe a class or concept, with a preview that is spread evenly over its range of scores."""
    members = rows.to_dict("records")
    indices = np.linspace(0, len(members) - 1, min(PREVIEW_COUNT, len(members))).round().astype(int)
    return {"name": name, "gloss": gloss, "members": members, "preview": [members[index] for index in indices]}


def _make_image_urls(paths: list[Any]) -> list[str]:
    embedded, linked = paths[:MAX_EMBEDDED_THUMBNAILS], paths[MAX_EMBEDDED_THUMBNAILS:]
    file_urls = [Path(path).absolute().as_uri() if isinstance(path, str) else "" for path in linked]
    return make_thumbnail_urls(embedded) + file_urls


def _compute_histogram(rows: pd.DataFrame, threshold: float | None) -> dict[str, Any]:
    """Count the accepted and rejected images in `BIN_COUNT` bins that span the scores and a finite `threshold`."""
    rows = rows[np.isfinite(rows.score)]
    thresholds = [threshold] if threshold is not None and np.isfinite(threshold) else []
    edges = np.histogram_bin_edges([*rows.score, *thresholds], BIN_COUNT)
    accepted, rejected = (np.histogram(rows.score[rows.rejected == value], edges)[0] for value in (False, True))
    return {
        "bins": list(zip(edges, edges[1:], accepted, rejected)),
        "max_count": max(1, (accepted + rejected).max()),
        "ticks": np.linspace(edges[0], edges[-1], 5),
        "thresholds": [(value, (value - edges[0]) / (edges[-1] - edges[0])) for value in thresholds],
    }


def _find_nearest_sources(model: TASC, rows: pd.DataFrame) -> list[list[str]]:
    """Return, for each row, the paths of the most similar source images of its likeliest class."""
    neighbours: list[list[str]] = [[] for _ in range(len(rows))]
    sources = _load_source_examples(model, set(rows.likeliest))
    if not sources or not isinstance(rows.path.iloc[0], str):
        return neighbours
    paths = rows.path.tolist()
    embeddings = embed_files(model.encoder(), paths, rows[KEY_COLUMN].tolist()).require_all(paths)  # cached by now
    for label, row_indices in rows.groupby("likeliest", sort=False).indices.items():
        if label in sources:
            source_paths, source_embeddings = zip(*sources[label])
            similarities = embeddings[row_indices.tolist()] @ torch.stack(source_embeddings).T
            nearest = similarities.topk(min(NEIGHBOUR_COUNT, len(source_paths))).indices.tolist()
            for row_index, columns in zip(row_indices, nearest):
                neighbours[row_index] = [source_paths[column] for column in columns]
    return neighbours


def _load_source_examples(model: TASC, labels: set[Any]) -> dict[Any, list[tuple[str, torch.Tensor]]]:
    """Return, for each of `labels`, the path and unit embedding [D] of its source examples whose files exist."""
    files, stored = model.source_files(), model.source_embeddings()
    indices = [index for index, (path, label) in enumerate(files) if label in labels and os.path.isfile(path)]
    if stored is None:  # a LoRA, or model formats 1 to 3
        embedded = embed_files(model.encoder(), [files[index][0] for index in indices])
        indices = [index for position, index in enumerate(indices) if position not in embedded.errors]
        embeddings = embedded.vectors
    else:
        embeddings = stored[indices]
    examples = defaultdict(list)
    for index, embedding in zip(indices, embeddings):
        path, label = files[index]
        examples[label].append((path, embedding))
    return examples
