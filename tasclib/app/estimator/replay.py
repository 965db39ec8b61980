"""Transfer a feedback log from one fit to another."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tasclib.app.estimator.model import FittedModel, Target
from tasclib.app.estimator.paths import ImagePaths
from tasclib.app.feedback.labels import canonicalize_labels
from tasclib.app.feedback.log import Acceptance, Correction, FeedbackLog, LabelStep, Step
from tasclib.app.feedback.outputs import CachedPredictions, unpack_keys
from tasclib.config import Config
from tasclib.embeddings.store import l2_normalize
from tasclib.errors import InputError
from tasclib.settings.groups import PRECOMPUTED


def has_same_fit(model: FittedModel, other: FittedModel) -> bool:
    """Return whether the two models give the same predictions before any feedback."""
    return model.fit_id == other.fit_id or model.stored.compute_key() == other.stored.compute_key()


def replay_log(model: FittedModel, other: FittedModel) -> FittedModel:
    """Return `model` with the steps of `other` merged into its log. `other`'s method and encoder are not run."""
    steps = model.log.get_new_steps(other.log)
    check_compatible(model.stored.config, other, steps)
    images = None
    if any(isinstance(step, LabelStep) for step in steps):
        target = model.require_feedback("replay")
        steps = _canonicalize_steps(steps, model)
        images = other.log.images
        if (model.source is None) != (other.source is None) or not has_same_fit(model, other):
            steps, images = _transfer_images(steps, model, target, other)
    new_step_by_id = {step.id: step for step in steps}
    steps = [new_step_by_id.get(step.id, step) for step in other.log.steps]
    log = model.log.merge(FeedbackLog(tuple(steps), other.log.undone_ids, images))
    ancestor_ids = (model.ancestor_ids | other.ancestor_ids | {other.fit_id}) - {model.fit_id}
    return replace(model, log=log, ancestor_ids=ancestor_ids)


def check_compatible(config: Config, other: FittedModel, steps: Sequence[Step]) -> None:
    """Raise `InputError` unless a fit with `config` can apply these `steps` of `other`."""
    method, supports_feedback = Path(config.method).name, config.spec.supports_feedback
    remedy = f"Fit with method={other.method_name!r}, or use another directory."
    if not supports_feedback and any(isinstance(step, LabelStep) for step in steps):
        raise InputError(f"The earlier model holds corrections, which method={method!r} can't learn from. {remedy}")
    if steps and method != other.method_name and not (supports_feedback and other.supports_feedback):
        raise InputError(f"The earlier model holds a threshold, which does not apply to method={method!r}. {remedy}")


def _canonicalize_steps(steps: list[Step], model: FittedModel) -> list[Step]:
    """Return `steps` with each label in the spelling of `model`'s class, if it has one."""
    labels = [label for step in steps if isinstance(step, LabelStep) for label in step.labels]
    spellings = iter(canonicalize_labels(labels, model.feedback.classes))
    return [
        replace(step, labels=[next(spellings) for _ in step.labels]) if isinstance(step, LabelStep) else step
        for step in steps
    ]


def _transfer_images(
    steps: list[Step], model: FittedModel, target: Target, other: FittedModel
) -> tuple[list[Step], CachedPredictions]:
    """Return the steps, and `model`'s outputs for their images: from its target, stored features, or their files."""
    keys = [key for step in steps if isinstance(step, LabelStep) for key in step.keys]
    parts, previous = [target.outputs.select(keys)], other.log.images
    has_same_encoder = _has_same_encoder(model, other)
    if previous and not other.source and not has_same_encoder:
        raise InputError(
            "The earlier model has format 3, whose corrections apply only with its own encoder. "
            f"Fit with model={other.stored.config.model!r} and save once, or use another directory."
        )
    if previous and other.source and has_same_encoder:
        parts.append(model.compute_outputs(l2_normalize(previous.features.numpy()), previous.content_keys))

    new_key_by_old: dict[str, str] = {}
    missing_keys = set(keys).difference(*(part.content_keys for part in parts))
    if missing_keys:
        candidates = _add_corrected_files(target.outputs, steps, missing_keys, model)
        if previous and has_same_encoder:  # model format 3 identifies images by fingerprint only
            matches = zip(previous.content_keys, previous.find_in(candidates).tolist())
            new_key_by_old = {
                key: candidates.content_keys[index] for key, index in matches if key in missing_keys and index >= 0
            }
        parts.append(candidates.select([new_key_by_old.get(key, key) for key in missing_keys]))

    transferred = []
    for step in steps:
        if isinstance(step, LabelStep):
            step = replace(step, keys=[new_key_by_old.get(key, key) for key in step.keys])
        transferred.append(replace(step, prior_concept=None) if isinstance(step, Acceptance) else step)
    return transferred, CachedPredictions.concatenate(parts)


def _has_same_encoder(model: FittedModel, other: FittedModel) -> bool:
    """Return whether features are comparable. Precomputed ones have no encoder, so two fits must share an image."""
    if model.stored.get_encoder_key() != other.stored.get_encoder_key():
        return False
    return model.stored.config.model != PRECOMPUTED or not _get_all_keys(model).isdisjoint(_get_all_keys(other))


def _get_all_keys(model: FittedModel) -> set[str]:
    source_keys = unpack_keys(model.source.key_bytes) if model.source else []
    return {*source_keys, *(model.target.outputs.content_keys if model.target else [])}


def _add_corrected_files(
    outputs: CachedPredictions, steps: list[Step], keys: set[str], model: FittedModel
) -> CachedPredictions:
    """Return `outputs`, then the outputs for the files that are now at the paths of the corrected images `keys`."""
    paths = [
        path
        for step in steps
        if isinstance(step, Correction)
        for key, path in zip(step.keys, ImagePaths(step.names, step.base).resolve_paths())
        if key in keys and isinstance(path, str) and os.path.isfile(path)
    ]
    embedded = model.embed(paths)
    if not embedded.keys:
        return outputs
    return CachedPredictions.concatenate([outputs, model.compute_outputs(embedded.embeddings, embedded.keys)])
