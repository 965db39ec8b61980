"""Convert a user's corrections and accepted concepts to steps of the feedback log."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from tasclib.app.estimator.model import FittedModel, Target
from tasclib.app.feedback.labels import canonicalize_labels, get_unknown_label, parse_label
from tasclib.app.feedback.log import Acceptance, Correction, LabelStep
from tasclib.app.feedback.outputs import CachedPredictions
from tasclib.app.inputs.corrections import DATAFRAME, KEY_COLUMN, LabelledRow, read_corrections
from tasclib.data.names import normalize_label
from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error


def add_corrections(model: FittedModel, corrections: Any, reader_options: list[Any], action_id: str) -> FittedModel:
    """Return `model` with one more step, if `corrections` holds any. It takes every form of `TASC.correct`."""
    target, classes = model.require_feedback("correct"), model.feedback.classes
    rows, table = read_corrections(corrections, get_unknown_label(classes), *reader_options)
    labels = canonicalize_labels([parse_label(row.label, classes, str(row.name)) for row in rows], classes)
    rows = _select_corrections(model, [row._replace(label=label) for row, label in zip(rows, labels)], table)
    if not rows:
        return model
    rows = [_resolve_key_as_name(row, target) for row in rows]
    images = _load_displayed_images(model, target, rows)
    duplicates = images.find_in(images).tolist()
    if conflicts := [row.name for row, duplicate in zip(rows, duplicates) if row.label != rows[duplicate].label]:
        raise InputError(f"The same image is given two labels: {format_truncated_list(conflicts)}. Keep one.")
    step = Correction(
        action_id=action_id,
        keys=images.content_keys,
        labels=[row.label for row in rows],
        names=[row.name for row in rows],
        base=os.getcwd(),
        table=table,
    )
    return replace(model, log=model.log.append(step, images))


def _select_corrections(model: FittedModel, rows: list[LabelledRow], table: str) -> list[LabelledRow]:
    """Return the edited rows, and the unedited rows that revert an earlier edit of a table of predictions.

    An unedited row reverts a correction from the same file. It reverts one from another copy of the predictions only
    if `rows` has no new edit, since two people may each have edited different rows of their own copy.
    """
    latest: dict[str, tuple[Any, str]] = {}  # content key or name -> label and table
    for step in model.log.get_steps(Correction):
        for key, name, label in zip(step.keys, step.names, step.labels):
            latest[key] = latest[str(name)] = label, step.table
    previous = [latest.get(row.key or str(row.name)) for row in rows]
    has_new_edit = any(row.is_edited and (entry is None or entry[0] != row.label) for row, entry in zip(rows, previous))
    selected, ignored_names = [], []
    for row, entry in zip(rows, previous):
        if row.is_edited:
            selected.append(row)
        elif entry and entry[0] != row.label:
            is_same_file = entry[1] == table != DATAFRAME
            if is_same_file or (entry[1] and not has_new_edit):
                selected.append(row)
            else:
                ignored_names.append(row.name)
    if ignored_names:
        warnings.warn(
            f"Your earlier corrections of {format_truncated_list(ignored_names)} are kept, although the table has the "
            "model's original label. To change them, give a table with only the columns path and label.",
            stacklevel=4,
        )
    return selected


def _resolve_key_as_name(row: LabelledRow, target: Target) -> LabelledRow:
    """Return `row` with a path and a key, if its name is the content key of a target image."""
    if (index := target.outputs.index_by_key.get(row.name)) is None:
        return row
    return row._replace(name=target.paths.resolve_paths()[index], key=row.name)


def _load_displayed_images(model: FittedModel, target: Target, rows: Sequence[LabelledRow]) -> CachedPredictions:
    """Return the outputs for the contents that each row's label was given for. Target images need no file."""
    stored = [images for images in (target.outputs, model.log.images) if images]
    stored_keys = {key for images in stored for key in images.content_keys}
    paths = {
        row.name: os.path.expanduser(row.name)
        for row in rows
        if isinstance(row.name, str) and row.key not in stored_keys
    }
    paths = {name: path for name, path in paths.items() if os.path.isfile(path)}
    embedded = model.embed_all(list(paths.values()))
    current = model.compute_outputs(embedded.embeddings, embedded.keys) if paths else target.outputs[:0]
    current_index_by_name = {name: index for index, name in enumerate(paths)}
    has_content_keys = model.source is not None  # model format 3 has only keys of fingerprints

    keys, missing_names, changed_names = [], [], []
    for row in rows:
        target_index, current_index = target.paths.find_index(row.name), current_index_by_name.get(row.name)
        if target_index is not None and row.key in target.outputs.index_by_key:
            if target.outputs.content_keys[target_index] != row.key:  # the path and the key name two target images
                changed_names.append(row.name)
            keys.append(row.key)
        elif row.key in stored_keys or row.key in current.index_by_key:
            keys.append(row.key)
        elif row.key and (current_index is not None or (target_index is not None and has_content_keys)):
            changed_names.append(row.name)
        elif current_index is not None:
            if target_index is not None and current[[current_index]].find_in(target.outputs[[target_index]]) < 0:
                changed_names.append(row.name)
            keys.append(current.content_keys[current_index])
        elif target_index is not None:
            keys.append(target.outputs.content_keys[target_index])
        else:
            missing_names.append(row.name)
    if missing_names:
        raise InputError(
            f"These are not files, nor images of the model's target: {format_truncated_list(missing_names)}"
        )
    if changed_names:
        raise InputError(
            f"The contents or paths of {format_truncated_list(changed_names)} have changed since predicting, so the "
            f"labels may be for other images. Omit them, or predict again and edit that table, with its {KEY_COLUMN}."
        )
    return CachedPredictions.concatenate([*(images.select(keys) for images in stored), current]).select(keys)


def add_acceptance(model: FittedModel, concept: str, name: Any, action_id: str) -> FittedModel:
    """Return `model` with a step that gives the class `name` to the rejected target images of `concept`."""
    target, feedback = model.require_feedback("accept"), model.feedback
    predictions, concepts = model.target_predictions, model.stored.concepts
    indices = predictions.concept[predictions.rejected].unique().tolist()
    index_by_concept = {concepts[index]: index for index in indices if index >= 0}
    if not index_by_concept:
        raise InputError("The model has no new concept")
    concept_by_key = {normalize_label(word): word for word in index_by_concept}
    word = concept if concept in index_by_concept else concept_by_key.get(normalize_label(concept))
    if word is None:
        raise make_unknown_name_error("concept", concept, index_by_concept)
    label = parse_label(concept if name is None else name, feedback.classes, "name")
    labels = canonicalize_labels([label], feedback.classes)
    if labels == [None]:
        raise InputError(f"name={label!r} is the label of rejected images. Give the class another name.")
    is_member = (predictions.concept == index_by_concept[word]) & ~feedback.find_corrected(target.outputs)
    if not is_member.any():
        raise InputError(f"You labelled every image of the concept {word!r} as unknown. Correct those images instead.")
    members = target.outputs[is_member]
    assert feedback.threshold is not None
    step = Acceptance(
        action_id=action_id, keys=members.content_keys, labels=labels, concept=word, threshold=feedback.threshold
    )
    return replace(model, log=model.log.append(step, members))


def tabulate_corrections(model: FittedModel) -> pd.DataFrame:
    """Return a row for each corrected image and accepted concept, in order."""
    unknown_label, rows = get_unknown_label(model.feedback.classes), []
    for number, step in enumerate(model.log.get_steps(LabelStep), 1):
        labels = [unknown_label if label is None else label for label in step.labels]
        if isinstance(step, Correction):
            rows += [(number, name, "", label, key) for name, label, key in zip(step.names, labels, step.keys)]
        elif isinstance(step, Acceptance):
            rows.append((number, "", step.concept, labels[0], ""))
    return pd.DataFrame(rows, columns=["step", "path", "concept", "label", KEY_COLUMN])
