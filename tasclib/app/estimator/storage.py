"""Save and load a `FittedModel`. docs/formats.md describes the layout."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tasclib.app.estimator.model import FittedModel, Source, SourceExamples, Target
from tasclib.app.estimator.paths import ImagePaths
from tasclib.app.estimator.replay import has_same_fit, replay_log
from tasclib.app.feedback.log import STEP_TYPES, FeedbackLog
from tasclib.app.feedback.outputs import CachedPredictions
from tasclib.data.names import normalize_label
from tasclib.embeddings.store import l2_normalize
from tasclib.errors import InputError, format_truncated_list
from tasclib.methods import serialization
from tasclib.methods.serialization import Attachment, StoredModel
from tasclib.utils.storage import acquire_file_lock

_LOCK_NAME = ".lock"
_KIND_BY_TYPE = {step_type: kind for kind, step_type in STEP_TYPES.items()}


def save_model(model: FittedModel, arguments: Mapping[str, Any], directory: Path, replay: bool) -> FittedModel:
    """Merge the log in `directory` into `model`'s, write the result there under a lock, and return it.

    `arguments` is `TASC.get_params()`, and `replay` is that of `TASC.save`.
    """
    with acquire_file_lock(directory / _LOCK_NAME):
        if saved := read_saved_model(directory):
            if replay:
                _check_same_task(model, saved, directory)
            else:
                _check_replaceable(model, saved, directory)
            model = replay_log(model, saved)
        serialization.save_model(model.stored, directory, _to_attachment(model, arguments))
    return model


def load_model(directory: Path, method: str, pretrained: str) -> tuple[FittedModel, dict[str, Any]]:
    """Return the model in `directory` and the estimator's arguments, which are empty for a benchmark run."""
    stored, attachment = serialization.load_model(directory, method, pretrained)
    return _from_attachment(stored, attachment), attachment.metadata.get("params", {})


def read_saved_model(directory: Path) -> FittedModel | None:
    """Return the model that saving to `directory` would replace, if any. Only its log may be used."""
    if not (directory / serialization.FILE).exists():
        return None
    try:
        return _from_attachment(*serialization.read_model(directory))
    except InputError as error:
        raise InputError(f"{error}. Delete that model, or use another directory.") from error


def _check_same_task(model: FittedModel, saved: FittedModel, directory: Path) -> None:
    """Refuse to take over the steps of a fit that shares neither a source class nor a target image with `model`."""
    identifiers, saved_identifiers = (
        {*map(normalize_label, fit.stored.classes), *(fit.target.outputs.content_keys if fit.target else ())}
        for fit in (model, saved)
    )
    if identifiers.isdisjoint(saved_identifiers) and model.log.get_new_steps(saved.log):
        raise InputError(
            f"The model in {directory} holds corrections for other classes "
            f"({format_truncated_list(saved.stored.classes)}) and images. Use another directory."
        )


def _check_replaceable(model: FittedModel, saved: FittedModel, directory: Path) -> None:
    """Refuse to replace a later fit of `model`, or an unrelated fit that has steps."""
    if has_same_fit(model, saved):
        return
    if model.fit_id in saved.ancestor_ids and saved.fit_id not in model.ancestor_ids:
        raise InputError(
            f"The model in {directory} was refitted after this one was loaded, so nothing was saved. "
            "Load it again. TASC.load(directory).replay(this_model) keeps the unsaved steps."
        )
    is_related = {model.fit_id, *model.ancestor_ids} & {saved.fit_id, *saved.ancestor_ids}
    if not is_related and model.log.get_new_steps(saved.log):
        raise InputError(
            f"The model in {directory} is another fit, and holds corrections or a threshold. "
            "Pass replay=True to apply them to this model, or save to another directory."
        )


def _to_attachment(model: FittedModel, arguments: Mapping[str, Any]) -> Attachment:
    metadata: dict[str, Any] = {
        "params": json.loads(json.dumps(arguments, default=_convert_to_json)),
        "width": model.width,
        "unreadable": model.unreadable,
        "summary": model.stored_summary,
        "examples": asdict(model.examples),
        "fit_id": model.fit_id,
        "ancestor_ids": sorted(model.ancestor_ids),
        "steps": [{"kind": _KIND_BY_TYPE[type(step)], **vars(step)} for step in model.log.steps],
        "undone_ids": sorted(model.log.undone_ids),
    }
    groups: dict[str, dict[str, Tensor]] = {"log": model.log.images.to_tensors() if model.log.images else {}}
    if model.target:
        paths = model.target.paths
        metadata["target"] = {"names": paths.names, "base": paths.base, "copy_indices": model.target.copy_indices}
        groups["target"] = model.target.outputs.to_tensors()
    if model.source:
        values = {field.name: getattr(model.source, field.name) for field in fields(Source)}
        metadata["source"] = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        groups["source"] = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        half = model.source.embeddings.half()
        if torch.equal(l2_normalize(half.numpy()), model.source.embeddings):  # true for embeddings of files
            groups["source"]["embeddings"] = half
    tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
    return Attachment(metadata, tensors)


def _from_attachment(stored: StoredModel, attachment: Attachment) -> FittedModel:
    metadata, source, target = attachment.metadata, None, None
    if "source" in metadata:
        tensors = attachment.get_group("source")
        if tensors["embeddings"].dtype == torch.float16:
            tensors["embeddings"] = l2_normalize(tensors["embeddings"].numpy())
        source = Source(**metadata["source"] | tensors)
    if values := metadata.get("target"):
        outputs = CachedPredictions(**attachment.get_group("target"))
        target = Target(ImagePaths(values["names"], values["base"]), outputs, values["copy_indices"])
    examples = SourceExamples(ImagePaths([], ""), [], [])
    if values := metadata.get("examples"):
        examples = SourceExamples(ImagePaths(**values["paths"]), values["labels"], values["indices"])
    steps = tuple(STEP_TYPES[values.pop("kind")](**values) for values in map(dict, metadata.get("steps", ())))
    log_tensors = attachment.get_group("log")
    log_images = CachedPredictions(**log_tensors) if log_tensors else None
    return FittedModel(
        stored=stored,
        width=metadata.get("width"),
        unreadable=metadata.get("unreadable", {}),
        examples=examples,
        source=source,
        target=target,
        log=FeedbackLog(steps, frozenset(metadata.get("undone_ids", ()))).add_images(log_images),
        fit_id=metadata.get("fit_id") or stored.compute_key(),
        ancestor_ids=frozenset(metadata.get("ancestor_ids", ())),
        stored_summary=metadata.get("summary", []),
    )


def _convert_to_json(value: Any) -> Any:
    """Convert the arrays, sets and paths among the estimator's arguments."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, set) else str(value)
