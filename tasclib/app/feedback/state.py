"""Apply a feedback log to a fitted method's outputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.app.feedback import review, update
from tasclib.app.feedback.log import Acceptance, Correction, FeedbackLog, LabelStep, ThresholdChange
from tasclib.app.feedback.outputs import CachedPredictions
from tasclib.app.feedback.update import UNKNOWN

ACCEPTED_SCORE = 1 - update.LABEL_SMOOTHING  # of an image that follows an accepted concept
MIN_CONCEPT_FRACTION = 0.25  # of an accepted concept's members, for a concept of a later fit to continue it
_BATCH_SIZE = 4_096
_EPSILON = 1e-6


class FinalPredictions(NamedTuple):
    """The predictions for N images after all feedback. Each field is [N]."""

    closed: Tensor
    runner_up: Tensor  # or -1
    score: Tensor
    rejected: Tensor
    concept: Tensor  # or -1
    doubt: Tensor  # the probability of an error; without feedback support, only a ranking


class _AcceptedConcept(NamedTuple):
    members: CachedPredictions
    class_index: int
    threshold: float

    def find_followers(self, images: CachedPredictions) -> Tensor:
        """Return a mask [N] of the images that share the members' concept and lie near their centre."""
        concepts, counts = self.members.concept.unique(return_counts=True)
        concepts = concepts[counts >= min(MIN_CONCEPT_FRACTION * len(self.members), int(counts.max()))]
        embeddings = self.members.embedding.double()
        centre = F.normalize(embeddings.mean(0), dim=0)
        min_cosine = update.compute_border_cosine((embeddings @ centre).median())
        return torch.isin(images.concept, concepts) & (images.embedding.double() @ centre >= min_cosine)


@dataclass(frozen=True, repr=False)
class FeedbackState:
    """A fit's classes and threshold, with the log that modifies them."""

    source_classes: list[Any]
    fitted_threshold: float | None  # None for a method with its own rejection rule
    kernel_length: float | None  # None for a model that can't learn from corrections
    log: FeedbackLog

    @cached_property
    def classes(self) -> list[Any]:
        """The source classes, then those that the log adds."""
        labels = [label for step in self.log.get_steps(LabelStep) for label in step.labels if label is not None]
        label_by_text: dict[str, Any] = {}
        for label in (*self.source_classes, *labels):
            label_by_text.setdefault(str(label), label)
        return list(label_by_text.values())

    @property
    def threshold_override(self) -> float | None:
        """The threshold that the user set last, if any."""
        changes = self.log.get_steps(ThresholdChange)
        return changes[-1].threshold if changes else None

    @property
    def threshold(self) -> float | None:
        """The score below which an image is rejected."""
        return self.fitted_threshold if self.threshold_override is None else self.threshold_override

    def predict(self, images: CachedPredictions, threshold: float | None = None) -> FinalPredictions:
        """Return the predictions for `images` after all steps. `threshold` overrides the current one."""
        if self.kernel_length is None:
            return _apply_threshold(images, self.threshold_override if threshold is None else threshold)
        threshold = self.threshold if threshold is None else threshold
        assert threshold is not None
        starts = range(0, len(images), _BATCH_SIZE)
        batches = [self._predict_batch(images[start : start + _BATCH_SIZE], threshold)[0] for start in starts]
        return FinalPredictions(*map(torch.cat, zip(*batches)))

    def compute_probabilities(self, images: CachedPredictions) -> Tensor:
        """Return the probabilities [N, classes + 1] of `classes` and, last, of "unknown", after all steps."""
        batches = []
        for start in range(0, len(images), _BATCH_SIZE):
            batch = images[start : start + _BATCH_SIZE]
            probabilities = torch.zeros(len(batch), len(self.classes) + 1, dtype=torch.float64)
            if self._update:
                probabilities[:, self._update.columns] = self._update.compute_probabilities(batch)
            else:
                known, source_class_count = batch.score.double(), len(self.source_classes)
                by_class = known[:, None] * batch.get_class_logits(source_class_count).softmax(1)
                probabilities[:, :source_class_count], probabilities[:, UNKNOWN] = by_class, 1 - known
            predictions, is_moved = self._predict_batch(batch, threshold=0.0)
            probabilities[is_moved] = (
                ACCEPTED_SCORE * F.one_hot(predictions.closed[is_moved], len(self.classes) + 1).double()
            )
            probabilities[is_moved, UNKNOWN] = 1 - ACCEPTED_SCORE
            batches.append(probabilities)
        return torch.cat(batches)

    def find_corrected(self, images: CachedPredictions) -> Tensor:
        """Return a mask [N] of the images that the user has labelled one by one."""
        return images.find_in(self._update.corrected if self._update else images[:0]) >= 0

    def select_for_review(self, images: CachedPredictions, count: int) -> list[int]:
        """Return the indices of the `count` uncorrected images whose labels would be most informative."""
        assert self.kernel_length is not None
        doubt, is_corrected = self.predict(images).doubt, self.find_corrected(images)
        return review.select_images(images, doubt, is_corrected, self.kernel_length, count)

    @cached_property
    def _index_by_label(self) -> dict[str, int]:
        return {str(label): index for index, label in enumerate(self.classes)}

    def _get_class_index(self, label: Any) -> int:
        return UNKNOWN if label is None else self._index_by_label[str(label)]

    def _get_accepted(self) -> list[tuple[Acceptance, _AcceptedConcept]]:
        """Return the acceptances that have a class and at least one member with outputs."""
        return [
            (step, _AcceptedConcept(members, self._get_class_index(step.labels[0]), step.threshold))
            for step in self.log.get_steps(Acceptance)
            if self.log.images and step.labels[0] is not None and (members := self.log.images.select(step.keys))
        ]

    @cached_property
    def _accepted_concepts(self) -> list[_AcceptedConcept]:
        return [concept for step, concept in self._get_accepted() if step.prior_concept is None]

    @cached_property
    def _update(self) -> update.Update | None:
        """Fit the classifier to the corrections. An image that was corrected twice counts with its later label."""
        if self.log.images is None or self.kernel_length is None:
            return None
        pairs = [pair for step in self.log.get_steps(Correction) for pair in zip(step.keys, step.labels)]
        pairs = [(key, label) for key, label in pairs if key in self.log.images.index_by_key]
        prior_concepts = tuple(
            update.PriorConcept.from_members(step.prior_concept, concept.class_index, concept.members)
            for step, concept in self._get_accepted()
            if step.prior_concept is not None
        )
        if not pairs and not prior_concepts:
            return None
        corrected = self.log.images.select([key for key, _ in pairs])
        labels = torch.tensor([self._get_class_index(label) for _, label in pairs], dtype=torch.long)
        is_latest = corrected.find_in(corrected) == torch.arange(len(labels))
        # A class that only an acceptance added gets no column, so that accepting changes no other probability.
        indices = {*range(len(self.source_classes)), *labels.tolist(), *(prior.class_index for prior in prior_concepts)}
        columns = torch.tensor([*sorted(indices - {UNKNOWN}), UNKNOWN])
        return update.fit_update(
            corrected[is_latest],
            labels[is_latest],
            columns,
            len(self.source_classes),
            self.kernel_length,
            prior_concepts,
        )

    def _predict_batch(self, images: CachedPredictions, threshold: float) -> tuple[FinalPredictions, Tensor]:
        """Return the predictions, and a mask [N] of the images whose class comes from an accepted concept."""
        closed, runner_up, score = images.closed, images.runner_up, images.score
        confidence = score * images.get_class_logits(len(self.source_classes)).softmax(1).amax(1)
        if self._update:
            probabilities = self._update.compute_probabilities(images)
            # Where a correction leaves classes tied at zero, the method's own order decides.
            top = (probabilities + _EPSILON * self._update.compute_prior(images).exp())[:, :UNKNOWN].topk(2)
            closed, runner_up = self._update.columns[top.indices.T]
            score, confidence = (1 - probabilities[:, UNKNOWN]).float(), top.values[:, 0].float()

        is_corrected = self.find_corrected(images)
        accepted_class = self._assign_accepted_classes(images, closed, score)
        is_moved = (accepted_class != UNKNOWN) & ~is_corrected
        runner_up = torch.where(is_moved & (closed != accepted_class), closed, runner_up)
        closed, confidence = torch.where(is_moved, accepted_class, closed), torch.where(is_moved, 1 - score, confidence)
        score = score.masked_fill(is_moved, ACCEPTED_SCORE)

        rejected = torch.where(is_corrected, score == 0, score < threshold)
        doubt = torch.where(rejected, score, 1 - confidence.float()).clamp_min(0)
        concept = torch.where(rejected, images.concept, -1)
        return FinalPredictions(closed, runner_up, score, rejected, concept, doubt), is_moved

    def _assign_accepted_classes(self, images: CachedPredictions, closed: Tensor, score: Tensor) -> Tensor:
        """Return the class [N] that an accepted concept gives each image, or `UNKNOWN`.

        `closed` and `score` [N] include the corrections. A member keeps its class unless they give it another one.
        Any other image follows a concept only if it would be rejected, so no image is taken from its class.
        """
        classes = torch.full_like(closed, UNKNOWN)
        for concept in self._accepted_concepts:
            is_candidate = (classes == UNKNOWN) & (score < concept.threshold)
            classes[is_candidate & concept.find_followers(images)] = concept.class_index
        for concept in self._accepted_concepts:
            is_changed = (closed != images.closed) | (images.score < concept.threshold)
            is_reassigned = is_changed & (score >= concept.threshold)
            classes[(images.find_in(concept.members) >= 0) & ~is_reassigned] = concept.class_index
        return classes


def _apply_threshold(images: CachedPredictions, threshold: float | None) -> FinalPredictions:
    """Return the predictions of a method without feedback support. With no `threshold`, its own rule rejects."""
    score = images.score
    rejected = images.rejected if threshold is None else score.double() < threshold
    border = score[rejected].max() if rejected.any() else score.min()
    return FinalPredictions(images.closed, images.runner_up, score, rejected, images.concept, -(score - border).abs())
