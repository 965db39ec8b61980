"""A fitted method's outputs for each image, in a form that is compact enough to store for a whole target."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tasclib.methods.model import Prediction, State, predict_in_batches
from tasclib.utils.storage import compute_digest

TOP_CLASS_COUNT = 8  # classes whose logits are stored
FINGERPRINT_WIDTH = 32  # dimensions, which are enough to identify an image
_OMITTED_LOGIT_MARGIN = 2.0  # the other classes' logits are set this far below the lowest stored one
_MAX_FINGERPRINT_DISTANCE = 0.02  # relative to the fingerprint's length
_KEY_BYTE_COUNT = 16
_MAX_BLOCK_ELEMENTS = 2**23


@dataclass(frozen=True, repr=False)
class CachedPredictions:
    """One row per image. The last three fields have no columns for a method that does not support feedback."""

    key_bytes: Tensor  # [N, 16], each image's content key
    closed: Tensor  # [N], the likeliest class
    runner_up: Tensor  # [N], or -1 if the method gives no logits
    score: Tensor  # [N]
    rejected: Tensor  # [N]
    concept: Tensor  # [N], or -1. With feedback, the concept that the image has if it is rejected
    features: Tensor  # [N, D] in half precision. Only 32 columns without feedback, and in model format 3
    top_classes: Tensor  # [N, k]
    top_logits: Tensor  # [N, k]
    embedding: Tensor  # [N, D'], in the method's own space and in half precision

    @classmethod
    def from_features(
        cls, method: str, state: State, features: Tensor, keys: Sequence[str], supports_feedback: bool
    ) -> Self:
        """Run `method` on unit `features` [N, D] of the images that have the content keys `keys`."""
        # An infinite threshold rejects every image, so that each gets a concept.
        query_state = {**state, "threshold": torch.tensor(torch.inf)} if supports_feedback else state
        batches = [_compact(batch, supports_feedback) for batch in predict_in_batches(method, query_state, features)]
        columns = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        if supports_feedback:
            columns["rejected"] = columns["score"] < state["threshold"]
        stored_features = features if supports_feedback else features[:, :FINGERPRINT_WIDTH]
        return cls(key_bytes=pack_keys(keys), features=stored_features.half(), **columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of `parts`. Features are truncated to the narrowest part's."""
        width = min(part.features.shape[1] for part in parts)
        tensors = [replace(part, features=part.features[:, :width]).to_tensors() for part in parts]
        return cls(**{name: torch.cat([part[name] for part in tensors]) for name in tensors[0]})

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the fields by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.closed)

    def __getitem__(self, indices: Tensor | slice | list[int]) -> Self:
        return type(self)(**{name: tensor[indices] for name, tensor in self.to_tensors().items()})

    @cached_property
    def content_keys(self) -> list[str]:
        """Each image's content key."""
        return unpack_keys(self.key_bytes)

    @cached_property
    def index_by_key(self) -> dict[str, int]:
        """The first row that has each content key."""
        return {key: index for index, key in reversed(list(enumerate(self.content_keys)))}

    def select(self, keys: Sequence[str]) -> Self:
        """Return a row for each of `keys` that is present."""
        return self[[self.index_by_key[key] for key in keys if key in self.index_by_key]]

    def get_class_logits(self, class_count: int) -> Tensor:
        """Return logits [N, class_count]. Those that were not stored are slightly below those that were."""
        stored = self.top_logits.double()
        floor = stored.amin(1, keepdim=True) - _OMITTED_LOGIT_MARGIN
        return floor.repeat(1, class_count).scatter(1, self.top_classes, stored)

    def find_in(self, others: CachedPredictions) -> Tensor:
        """Return each image's last row in `others`, or -1, as [N].

        Images match by fingerprint, so neither another machine's rounding nor new file metadata hides one.
        """
        if not len(self) or not len(others):
            return torch.full((len(self),), -1)
        width = min(self.features.shape[1], others.features.shape[1])
        fingerprints, references = (_compute_fingerprints(images.features[:, :width]) for images in (self, others))
        batches = fingerprints.split(max(1, _MAX_BLOCK_ELEMENTS // len(others)))
        minima = [torch.cdist(batch, references.flip(0)).min(1) for batch in batches]
        distances, reversed_indices = map(torch.cat, zip(*minima))
        is_match = distances < _MAX_FINGERPRINT_DISTANCE * fingerprints.norm(dim=1)
        return torch.where(is_match, len(others) - 1 - reversed_indices, -1)


def compute_embedding_keys(embeddings: np.ndarray) -> list[str]:
    """Return the content key of each row of `embeddings` [N, D]."""
    return [compute_digest(row) for row in embeddings]


def pack_keys(keys: Sequence[str]) -> Tensor:
    """Convert hexadecimal content keys to bytes [N, 16]."""
    return torch.tensor(np.frombuffer(bytes.fromhex("".join(keys)), np.uint8)).view(-1, _KEY_BYTE_COUNT)


def unpack_keys(key_bytes: Tensor) -> list[str]:
    """Invert `pack_keys`."""
    return [row.tobytes().hex() for row in key_bytes.numpy()]


def _compute_fingerprints(features: Tensor) -> Tensor:
    """Project features [N, D] to at most `FINGERPRINT_WIDTH` dimensions. A slice of sparse features could be zero."""
    if features.shape[1] <= FINGERPRINT_WIDTH:
        return features.double()
    projection = torch.randn(features.shape[1], FINGERPRINT_WIDTH, generator=torch.Generator().manual_seed(0))
    return (features.float() @ projection).double()


def _compact(batch: Prediction, supports_feedback: bool) -> dict[str, Tensor]:
    image_count, absent = len(batch.closed), torch.full_like(batch.closed, -1)
    logits = torch.zeros(image_count, 0) if batch.logits is None else batch.logits
    top = logits.topk(min(TOP_CLASS_COUNT, logits.shape[1]))
    stored_count = TOP_CLASS_COUNT if supports_feedback else 0
    embedding = batch.embedding if supports_feedback and batch.embedding is not None else torch.zeros(image_count, 0)
    return {
        "closed": batch.closed,
        "runner_up": top.indices[:, 1] if logits.shape[1] > 1 else absent,
        "score": batch.score.float(),
        "rejected": batch.rejected,
        "concept": absent if batch.concept is None else batch.concept,
        "top_classes": top.indices[:, :stored_count],
        "top_logits": top.values[:, :stored_count].float(),
        "embedding": embedding.half(),
    }
