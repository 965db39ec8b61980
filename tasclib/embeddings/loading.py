"""Selecting the image encoder that the `model` setting names."""

from typing import NoReturn

from PIL import Image

from tasclib.embeddings.clip import Clip
from tasclib.embeddings.image_encoder import ImageEncoder, reuse_loaded_encoder
from tasclib.embeddings.timm_encoder import TimmEncoder
from tasclib.errors import InputError
from tasclib.settings.groups import PRECOMPUTED, TIMM, Encoder


class PrecomputedEncoder(ImageEncoder):
    """The encoder of features that were computed elsewhere. It encodes neither images nor text."""

    code_digest = ""

    @property
    def image_size(self) -> NoReturn:
        self._load_forward()

    def preprocess(self, image: Image.Image) -> NoReturn:
        self._load_forward()

    def _load_forward(self) -> NoReturn:
        raise InputError(
            f"model={PRECOMPUTED!r} takes arrays of features and can't encode images. "
            "Pass features from the same encoder, or set model to an encoder."
        )


def load_encoder(settings: Encoder) -> ImageEncoder:
    """Return the image encoder with these settings: a `Clip` for an open_clip model. Weights load on first use."""
    if settings.model == PRECOMPUTED:
        return PrecomputedEncoder(settings)
    return reuse_loaded_encoder(TimmEncoder(settings) if settings.model.startswith(TIMM) else Clip(settings))
