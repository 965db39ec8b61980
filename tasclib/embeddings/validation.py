"""Checking, without labels, that an array of features comes from the named encoder."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tasclib.data import shipped
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.embeddings.store import l2_normalize
from tasclib.errors import InputError
from tasclib.settings.groups import PRECOMPUTED

MIN_REFERENCE_COSINE = 0.15  # unrelated features of 512 dimensions score 0 with a standard deviation below 0.05
_REFERENCE_GRID_SIZES = (2, 4, 16, 64)


def check_feature_origin(encoder: ImageEncoder, features: Tensor) -> None:
    """Raise an InputError if the unit `features` [N, D] are plainly not embeddings of `encoder`.

    The image embeddings of a contrastive image-text model lie in a narrow cone. Features from another model, and
    centred or rotated ones, are nearly orthogonal to its axis, and their cosines with text embeddings mean nothing.
    Encoders without text have no such cone in general, so only the width is checked for them.
    """
    if encoder.encoder.model == PRECOMPUTED or not len(features):
        return
    reference = compute_reference_direction(encoder)
    remedy = f"Set model to the encoder that computed them, or to {PRECOMPUTED!r}."
    if features.shape[1] != len(reference):
        raise InputError(
            f"The features have {features.shape[1]} dimensions; those of {encoder.encoder.title} have "
            f"{len(reference)}. {remedy}"
        )
    cosine = float((features.float() @ reference).mean())
    if encoder.encoder.has_text_encoder and cosine < MIN_REFERENCE_COSINE:
        raise InputError(
            f"These features are not embeddings of {encoder.encoder.title}, or were centred or rotated: their mean "
            f"cosine with its reference embeddings is {cosine:.2f}, below {MIN_REFERENCE_COSINE}. {remedy}"
        )


def compute_reference_direction(encoder: ImageEncoder) -> Tensor:
    """Return the unit mean [D] of the encoder's bundled embeddings, else of its embeddings of four random images."""
    if encoder.weights == shipped.WEIGHTS:
        embeddings = l2_normalize(shipped.load_vectors("pacs", "photo"))
    else:
        rng = np.random.default_rng(0)
        images = (
            Image.fromarray(rng.integers(256, size=(size, size, 3), dtype=np.uint8)) for size in _REFERENCE_GRID_SIZES
        )
        embeddings = encoder.encode_pixels(torch.stack([encoder.preprocess(image) for image in images]))
    return F.normalize(embeddings.mean(0), dim=0)
