"""Fit a method to a user's images, or to a stored source and a new target."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasclib.app.estimator.images import EmbeddedImages, compute_thumbnails, embed_images
from tasclib.app.estimator.model import FittedModel, Source, SourceExamples, Target
from tasclib.app.estimator.paths import ImagePaths
from tasclib.app.estimator.settings import build_config
from tasclib.app.feedback.outputs import CachedPredictions, pack_keys, unpack_keys
from tasclib.app.inputs import readers
from tasclib.config import Config, method_accepts_parameter
from tasclib.data import shipped
from tasclib.data.names import get_class_words, sort_classes
from tasclib.data.near_duplicates import find_near_duplicates
from tasclib.data.training_sets import find_training_sets
from tasclib.embeddings.loading import load_encoder
from tasclib.embeddings.templates import check_templates
from tasclib.embeddings.validation import check_feature_origin
from tasclib.embeddings.vocabulary import load_vocabulary
from tasclib.errors import InputError, format_truncated_list
from tasclib.methods.model import fit
from tasclib.methods.serialization import StoredModel
from tasclib.problem import Pixels, Problem
from tasclib.refinement.backbone import apply_adapter
from tasclib.settings.plus import PLUS_TRAINING_SETS

_EXAMPLES_PER_CLASS = 100
_SORT_KEY_WIDTH = 8  # leading coordinates of an embedding


def fit_model(arguments: Mapping[str, Any], source: Any, target: Any, labels: Any, classes: Any) -> FittedModel:
    """Fit a new model. `arguments` is `TASC.get_params()`, and the other parameters are those of `TASC.fit`."""
    config = build_config(arguments, has_source=classes is None)
    if classes is None:
        (source, labels), source_notices = _record_warnings(
            readers.read_source, source, labels, *get_reader_options(arguments)
        )
    else:
        source, labels, source_notices = [], readers.read_phrases(classes, "classes"), []
        readers.check_classes(labels)
    target, target_notices = _read_target(arguments, target)
    classes = sort_classes(labels)
    class_words = get_class_words(classes, arguments["class_names"], config.spec.needs_names)
    config = config.with_class_count(len(classes))
    nouns, templates = _read_vocabulary(arguments, class_words)
    width = None
    if config.encoder.has_text_encoder:
        width = load_vocabulary(config, nouns, templates).embed(class_words[:1]).shape[1]

    images = _embed_checked(config, source, width)
    labels = [labels[index] for index in images.readable_indices]
    if len(source) and (empty_classes := set(classes) - set(labels)):
        raise InputError(f"The class {format_truncated_list(sort_classes(empty_classes))} has no readable image")
    order = _sort_by_embedding(images.embeddings)
    all_paths, thumbnails = images.paths, compute_thumbnails(images)
    paths, labels = [all_paths[index] for index in order if all_paths], [labels[index] for index in order]
    index_by_label = {label: index for index, label in enumerate(classes)}
    has_left_out = (arguments["settings"] or {}).get("left_out") is not None
    stored_source = Source(
        embeddings=images.embeddings[order],
        labels=torch.tensor([index_by_label[label] for label in labels], dtype=torch.long),
        key_bytes=pack_keys(images.keys)[order],
        thumbnails=thumbnails[order] if paths else thumbnails,
        class_words=class_words,
        nouns=nouns,
        templates=templates,
        detects_training_sets=method_accepts_parameter(config.method, "left_out") and not has_left_out,
        unreadable=images.unreadable,
        notices=source_notices,
    )
    examples = _select_examples(paths, labels)
    return _fit(config, classes, stored_source, examples, Pixels(paths) if paths else None, target, target_notices)


def refit_model(model: FittedModel, arguments: Mapping[str, Any], target: Any) -> FittedModel:
    """Fit `model`'s settings and stored source to `target`. The result has an empty log."""
    config, remedy = model.stored.config, "Call fit(source, target) on a new TASC, then its replay(this_model)."
    if model.stored.has_lora:
        raise InputError(f"preset={config.preset!r} trains on the source's files, so it can't refit. {remedy}")
    if model.source is None:
        raise InputError(f"refit needs the source's embeddings, which this saved model lacks. {remedy}")
    return _fit(config, model.stored.classes, model.source, model.examples, None, *_read_target(arguments, target))


def get_reader_options(arguments: Mapping[str, Any]) -> list[Any]:
    """Return the estimator's arguments that `readers.read_labelled` takes after the images and labels."""
    return [arguments[name] for name in ("root", "path_column", "label_column", "class_names")]


def _fit(
    config: Config,
    classes: list[Any],
    source: Source,
    examples: SourceExamples,
    source_pixels: Pixels | None,
    target: readers.Images,
    target_notices: list[str],
) -> FittedModel:
    width = source.embeddings.shape[1]
    images = _embed_checked(config, target, width)
    readers.check_target(len(images.keys))
    names, paths = [images.names[index] for index in images.readable_indices], images.paths
    is_copy = _find_source_copies(images, source)
    copy_indices = np.flatnonzero(is_copy).tolist()
    input_notices = list(dict.fromkeys(source.notices + target_notices))
    if copy_indices:
        input_notices.append(_describe_copies([names[index] for index in copy_indices], len(names)))
    if unreadable := source.unreadable | images.unreadable:
        message = f"Fitting without unreadable files: {format_truncated_list(unreadable)}. See `unreadable_`."
        warnings.warn(message, stacklevel=4)

    order = [index for index in _sort_by_embedding(images.embeddings) if not is_copy[index]]
    target_pixels = Pixels([paths[index] for index in order]) if paths else None
    has_text = config.encoder.has_text_encoder
    encoders = load_vocabulary(config, source.nouns, source.templates) if has_text else load_encoder(config.encoder)
    problem = Problem(
        source.class_words,
        source.embeddings,
        source.labels,
        images.embeddings[order],
        encoders,
        source_pixels,
        target_pixels,
    )
    training_notices: list[str] = []
    if source.detects_training_sets:
        keys = [*unpack_keys(source.key_bytes), *(images.keys[index] for index in order)]
        config, training_notices = _leave_out_training_set(config, problem, keys)

    stored = StoredModel.from_model(fit(problem, config), config, classes)
    method_notices = stored.info.get("notices", [])
    for notice in (*input_notices, *stored.info.get("warnings", method_notices)):
        warnings.warn(notice, stacklevel=4)
    stored.info = stored.info | {"notices": [*method_notices, *input_notices, *training_notices]}

    if stored.has_lora:
        features = embed_images(stored.encoder(), paths, width).embeddings
    else:
        features = apply_adapter(images.embeddings.double(), stored.adapter)
    outputs = CachedPredictions.from_features(
        config.method, stored.state, features, images.keys, config.spec.supports_feedback
    )
    fitted_target = Target(ImagePaths(names, os.getcwd()), outputs, copy_indices)
    return FittedModel(stored, width, unreadable, examples, None if stored.has_lora else source, fitted_target)


def _embed_checked(config: Config, images: readers.Images, width: int | None) -> EmbeddedImages:
    """Encode files, or check that an array comes from the encoder in `config`."""
    encoder = load_encoder(config.encoder)
    embedded = embed_images(encoder, images, width)
    if isinstance(images, np.ndarray):
        check_feature_origin(encoder, embedded.embeddings)
    return embedded


def _record_warnings[Result](function: Callable[..., Result], *arguments: Any) -> tuple[Result, list[str]]:
    """Return the result of a reader, and the text of its warnings for the user."""
    with warnings.catch_warnings(record=True, action="always", category=readers.InputWarning) as records:
        result = function(*arguments)
    return result, [str(record.message) for record in records if record.category is readers.InputWarning]


def _read_target(arguments: Mapping[str, Any], target: Any) -> tuple[readers.Images, list[str]]:
    images, notices = _record_warnings(readers.read_images, target, arguments["root"], arguments["path_column"])
    readers.check_target(len(images))
    return images, notices


def _read_vocabulary(arguments: Mapping[str, Any], class_words: list[str]) -> tuple[list[str] | None, list[str] | None]:
    """Return the user's nouns and templates."""
    nouns = readers.read_phrases(arguments["vocabulary"], "vocabulary")
    if nouns and {noun.lower() for noun in nouns} <= {word.lower() for word in class_words}:
        raise InputError("vocabulary holds only the source classes. Add names for new classes, or omit it.")
    templates = readers.read_phrases(arguments["templates"], "templates")
    if templates:
        check_templates(templates)
    return nouns, templates


def _sort_by_embedding(embeddings: Tensor) -> list[int]:
    """Return an order that depends only on the contents, so that no path can affect the fit."""
    tie_breaker = embeddings.numpy() @ np.arange(embeddings.shape[1], dtype=np.float32)  # for sparse features
    return np.lexsort([tie_breaker, *embeddings[:, :_SORT_KEY_WIDTH].numpy().T]).tolist()


def _select_examples(paths: list[str], labels: list[Any]) -> SourceExamples:
    counts: Counter[Any] = Counter()
    indices = []
    for index, label in enumerate(labels[: len(paths)]):
        counts[label] += 1
        if counts[label] <= _EXAMPLES_PER_CLASS:
            indices.append(index)
    example_paths = ImagePaths([paths[index] for index in indices], os.getcwd())
    return SourceExamples(example_paths, [labels[index] for index in indices], indices)


def _find_source_copies(target: EmbeddedImages, source: Source) -> np.ndarray:
    """Return a mask [R] of the target's copies of source images, which would hide the shift between the domains."""
    if len(source.thumbnails) and target.paths:
        return find_near_duplicates(compute_thumbnails(target).numpy(), source.thumbnails.numpy())
    return find_near_duplicates(target.embeddings.numpy(), source.embeddings.numpy())


def _describe_copies(names: list[Any], image_count: int) -> str:
    """Return the notice on the copies `names`, or raise `InputError` if too few other images remain."""
    examples = format_truncated_list((name if isinstance(name, str) else f"row {name}" for name in names), 3)
    description = f"{len(names):,} of the {image_count:,} target images are copies of source images ({examples})."
    if image_count - len(names) < readers.MIN_TARGET:
        raise InputError(f"{description} Fitting needs at least {readers.MIN_TARGET} others: add unlabelled images.")
    return f"{description} They get predictions, but were excluded from fitting."


def _leave_out_training_set(config: Config, problem: Problem, keys: list[str]) -> tuple[Config, list[str]]:
    """Return `config` with weights that never saw the labels of these images, and notices that say so."""
    is_comparable = problem.image_encoder.weights == shipped.WEIGHTS
    embeddings = torch.cat([problem.source, problem.target]).numpy() if is_comparable else None
    names = find_training_sets(PLUS_TRAINING_SETS, keys, embeddings)
    notices = []
    if names:
        notices.append(f"These images overlap TASC+'s training set {names[0]}, so weights fitted without it are used.")
    if names[1:]:
        notices.append(
            f"They also overlap {', '.join(names[1:])}, and only one set can be left out: scores may be inflated."
        )
    return config.replace_unvalidated(left_out=names[0] if names else ""), notices
