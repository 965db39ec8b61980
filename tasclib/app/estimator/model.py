"""The state of a fitted estimator. It is immutable: each change returns a new `FittedModel`."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tasclib.app.estimator import answers
from tasclib.app.estimator.images import EmbeddedImages, embed_images
from tasclib.app.estimator.paths import ImagePaths
from tasclib.app.feedback.log import FeedbackLog, generate_id
from tasclib.app.feedback.outputs import CachedPredictions
from tasclib.app.feedback.state import FeedbackState, FinalPredictions
from tasclib.app.feedback.update import compute_kernel_length
from tasclib.app.inputs import readers
from tasclib.app.inputs.corrections import KEY_COLUMN
from tasclib.embeddings.validation import MIN_REFERENCE_COSINE, check_feature_origin
from tasclib.errors import InputError
from tasclib.methods.serialization import StoredModel
from tasclib.refinement.backbone import apply_adapter


@dataclass(frozen=True, repr=False)
class Source:
    """All that a fit needs apart from its settings and target. The M readable images are sorted by embedding."""

    embeddings: Tensor  # unit vectors [M, D]; M is 0 for class names alone
    labels: Tensor  # [M], class indices
    key_bytes: Tensor  # [M, 16], content keys
    thumbnails: Tensor  # [M, T], or no rows if embeddings were given
    class_words: list[str]
    nouns: list[str] | None  # the user's vocabulary
    templates: list[str] | None  # the user's prompts
    detects_training_sets: bool  # whether each fit sets `left_out`
    unreadable: dict[str, str]  # path -> reason
    notices: list[str]


@dataclass(frozen=True, repr=False)
class SourceExamples:
    """Some source files of each class, for reports."""

    paths: ImagePaths
    labels: list[Any]
    indices: list[int]  # in `Source`; empty for model formats 1 to 3


@dataclass(frozen=True, repr=False)
class Target:
    """The readable target images, in the order given."""

    paths: ImagePaths
    outputs: CachedPredictions
    copy_indices: list[int]  # of the copies of source images, which the fit excluded

    @cached_property
    def fitted_indices(self) -> list[int]:
        """The indices that are not in `copy_indices`."""
        return np.delete(np.arange(len(self.outputs)), self.copy_indices).tolist()

    @cached_property
    def kernel_length(self) -> float:
        """The distance over which a correction generalises."""
        return compute_kernel_length(self.outputs[self.fitted_indices])


@dataclass(frozen=True, repr=False)
class FittedModel:
    """A method's fitted state, the data that it was fitted on, and the user's feedback."""

    stored: StoredModel
    width: int | None  # of the encoder's embeddings
    unreadable: dict[str, str]  # path -> reason
    examples: SourceExamples
    source: Source | None  # None for a LoRA, a benchmark run and model formats 1 to 3
    target: Target | None  # None for a benchmark run and model format 1
    log: FeedbackLog = field(default_factory=FeedbackLog)
    fit_id: str = field(default_factory=generate_id)
    ancestor_ids: frozenset[str] = frozenset()  # of the fits whose logs this one has taken over
    stored_summary: list[list[Any]] = field(default_factory=list)  # model format 1 has this in place of a target

    @property
    def supports_feedback(self) -> bool:
        """Whether the model can learn from corrections and accepted concepts."""
        return self.target is not None and self.stored.config.spec.supports_feedback

    @property
    def method_name(self) -> str:
        """The built-in method's name, or the method file's."""
        return Path(self.stored.config.method).name

    @cached_property
    def feedback(self) -> FeedbackState:
        """The classes, threshold and predictions that follow from the log."""
        threshold = self.stored.state.get("threshold")
        kernel_length = self.target.kernel_length if self.target and self.supports_feedback else None
        return FeedbackState(
            self.stored.classes, None if threshold is None else float(threshold), kernel_length, self.log
        )

    @cached_property
    def target_predictions(self) -> FinalPredictions:
        """The predictions for the target."""
        return self.feedback.predict(self.require_target("target_predictions").outputs)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The name, status and image count of each class and new concept."""
        rows = self.stored_summary
        if self.target:
            rows = answers.make_summary_rows(self.target_predictions, self.feedback.classes, self.stored.concepts)
        return pd.DataFrame(rows, columns=["name", "status", "images"])

    def require_target(self, operation: str) -> Target:
        """Return the target, or raise an `InputError` that names `operation`."""
        if self.target is None:
            raise InputError(f"{operation} needs the target's predictions, which this saved model lacks. Fit again.")
        return self.target

    def require_feedback(self, operation: str) -> Target:
        """Return the target if the model can learn from corrections, or raise an `InputError`."""
        if not self.stored.config.spec.supports_feedback:
            raise InputError(
                f"method={self.method_name!r} can't learn from corrections, which {operation} needs. "
                "Fit again with method='tasc_plus'."
            )
        return self.require_target(operation)

    def embed(self, images: readers.Images) -> EmbeddedImages:
        """Encode files with this model's encoder, or check an array of embeddings."""
        if self.stored.has_lora and isinstance(images, np.ndarray):
            preset = self.stored.config.preset
            raise InputError(f"A model with preset={preset!r} has its own encoder: give it image files")
        embedded = embed_images(self.stored.encoder(), images, self.width)
        if isinstance(images, np.ndarray) and self.source and self.stored.config.encoder.has_text_encoder:
            source_cosine = embedded.embeddings.mean(0) @ self.source.embeddings.mean(0)  # NaN without source images
            if not source_cosine >= MIN_REFERENCE_COSINE:  # only then is it worth loading the encoder's weights
                check_feature_origin(self.stored.encoder(), embedded.embeddings)
        return embedded

    def embed_all(self, images: readers.Images) -> EmbeddedImages:
        """Call `embed`, and raise `InputError` if any image is unreadable."""
        embedded = self.embed(images)
        embedded.check_readable()
        return embedded

    def adapt(self, embeddings: Tensor) -> Tensor:
        """Return the unit features [N, D] that the method classifies. A LoRA is part of the encoder already."""
        return embeddings if self.stored.has_lora else apply_adapter(embeddings.double(), self.stored.adapter)

    def compute_outputs(self, embeddings: Tensor, keys: list[str]) -> CachedPredictions:
        """Run the method on the encoder's unit `embeddings` [N, D] of the images with the content keys `keys`."""
        stored, state = self.stored, self.stored.state
        if self.feedback.threshold_override is not None and not self.supports_feedback:
            state = state | {"threshold": torch.tensor(self.feedback.threshold_override, dtype=torch.float64)}
        features = self.adapt(embeddings)
        return CachedPredictions.from_features(stored.config.method, state, features, keys, self.supports_feedback)

    def predict(self, images: readers.Images) -> pd.DataFrame:
        """Return a row of `answers.COLUMNS` for each image."""
        embedded, columns = self.embed(images), {}
        if embedded.keys:
            predictions = self.feedback.predict(self.compute_outputs(embedded.embeddings, embedded.keys))
            columns = self._make_columns(predictions, embedded.keys)
        return answers.make_prediction_table(embedded.names, embedded.errors, columns)

    def predict_probabilities(self, images: readers.Images) -> Tensor:
        """Return the probabilities [N, classes + 1] of each class and, last, of "unknown"."""
        if not self.stored.config.spec.supports_feedback:
            raise InputError(
                f"The score of method={self.method_name!r} is not a probability. "
                "Use decision_function, or fit with method='tasc_plus'."
            )
        self.require_target("predict_proba")
        embedded = self.embed_all(images)
        return self.feedback.compute_probabilities(self.compute_outputs(embedded.embeddings, embedded.keys))

    def predict_target(self) -> pd.DataFrame:
        """Return a row of `answers.COLUMNS` for each target image, without reading any file."""
        target = self.require_target("target_predictions")
        columns = self._make_columns(self.target_predictions, target.outputs.content_keys)
        return answers.make_prediction_table(target.paths.resolve_paths(), {}, columns)

    def _make_columns(self, predictions: FinalPredictions, keys: list[str]) -> dict[str, list[Any]]:
        classes, concepts, class_words = self.feedback.classes, self.stored.concepts, None
        if self.supports_feedback:
            source_class_count = len(self.stored.classes)
            class_words = [*concepts[:source_class_count], *map(str, classes[source_class_count:])]
        return answers.make_prediction_columns(predictions, classes, concepts, class_words) | {KEY_COLUMN: keys}
