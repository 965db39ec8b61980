"""The log of what a user has taught: corrections, accepted concepts and threshold changes.

Steps refer to images by content key and to classes by label, so they stay valid under another fit. Each step has a
unique id, and the ids of undone steps are retained, so two copies of a log can always be merged.
"""

import os
import uuid
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

from tasclib.app.feedback.outputs import CachedPredictions


def generate_id() -> str:
    """Return a random identifier."""
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Step:
    """One change. Consecutive steps with the same `action_id` are undone together."""

    id: str = field(default_factory=generate_id)
    action_id: str = field(default_factory=generate_id)

    def describe(self) -> str:
        """Return a short phrase for the user."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class LabelStep(Step):
    """A step that labels images."""

    keys: list[str]  # the images' content keys
    labels: list[Any]  # None is the unknown label


@dataclass(frozen=True, kw_only=True)
class Correction(LabelStep):
    """A label for each image."""

    names: list[Any]  # paths relative to `base`, or row indices of embeddings
    base: str = ""
    table: str = ""  # the edited table of predictions that the labels came from, if any

    def describe(self) -> str:
        if len(self.keys) > 1:
            return f"correcting {len(self.keys):,} images"
        (name,), (label,) = self.names, self.labels
        image = os.path.basename(name) if isinstance(name, str) else f"row {name}"
        return f"correcting {image} to {'unknown' if label is None else label}"


@dataclass(frozen=True, kw_only=True)
class Acceptance(LabelStep):
    """A discovered concept that became a class. `keys` are its members, and `labels` holds that one class."""

    concept: str
    threshold: float  # the one under which the members were rejected
    prior_concept: int | None = None  # from model format 3: the concept's index, with which it alters the prior

    def describe(self) -> str:
        return f"accepting the concept {self.concept} as {self.labels[0]}"


@dataclass(frozen=True, kw_only=True)
class ThresholdChange(Step):
    """A new score below which images are rejected."""

    threshold: float

    def describe(self) -> str:
        return f"setting the threshold to {self.threshold:.4g}"


STEP_TYPES: dict[str, type[Step]] = {"correct": Correction, "accept": Acceptance, "threshold": ThresholdChange}


@dataclass(frozen=True, repr=False)
class FeedbackLog:
    """An immutable sequence of steps, so a failed change leaves nothing half done.

    `images` holds the fitted method's outputs for the images in `steps`, and is None if there are none. An image
    that is missing from it has no effect until a later fit finds its contents again.
    """

    steps: tuple[Step, ...] = ()
    undone_ids: frozenset[str] = frozenset()
    images: CachedPredictions | None = None

    def get_steps[Kind: Step](self, kind: type[Kind]) -> list[Kind]:
        """Return the steps of one type, in order."""
        return [step for step in self.steps if isinstance(step, kind)]

    def get_actions(self) -> list[list[Step]]:
        """Return the steps, grouped by action."""
        return [list(steps) for _, steps in groupby(self.steps, lambda step: step.action_id)]

    def get_missing_keys(self) -> set[str]:
        """Return the content keys in `steps` that have no row in `images`."""
        return set(self._get_keys()).difference(self.images.content_keys if self.images else ())

    def get_new_steps(self, other: FeedbackLog) -> list[Step]:
        """Return the steps of `other` that this log neither holds nor has undone."""
        known_ids = self.undone_ids | {step.id for step in self.steps}
        return [step for step in other.steps if step.id not in known_ids]

    def append(self, step: Step, images: CachedPredictions | None = None) -> Self:
        """Return the log with one more step. `images` are those that it labels."""
        return replace(self, steps=(*self.steps, step)).add_images(images)

    def undo(self) -> Self:
        """Return the log without its last action."""
        action = self.get_actions()[-1]
        undone_ids = self.undone_ids | {step.id for step in action}
        return replace(self, steps=self.steps[: -len(action)], undone_ids=undone_ids).add_images(None)

    def merge(self, other: FeedbackLog) -> Self:
        """Return the steps of `other`, then those that only this log has, without any that either has undone.

        `other.images` must hold outputs of the same fit as `images`.
        """
        undone_ids = self.undone_ids | other.undone_ids
        step_by_id = {step.id: step for step in (*other.steps, *self.steps)}
        steps = tuple(step for step in step_by_id.values() if step.id not in undone_ids)
        return replace(self, steps=steps, undone_ids=undone_ids).add_images(other.images)

    def add_images(self, images: CachedPredictions | None) -> Self:
        """Return the log with exactly one row, from its own `images` or else from these, per image in `steps`."""
        parts = [part for part in (self.images, images) if part]
        selected = CachedPredictions.concatenate(parts).select(self._get_keys()) if parts else None
        return replace(self, images=selected or None)

    def _get_keys(self) -> list[str]:
        return list(dict.fromkeys(key for step in self.get_steps(LabelStep) for key in step.keys))
