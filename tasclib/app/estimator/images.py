"""Embed a user's images, and identify them by their contents."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tasclib.app.feedback.outputs import compute_embedding_keys
from tasclib.app.inputs import readers
from tasclib.data import pixels
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.embeddings.images import embed_files
from tasclib.embeddings.store import VectorStore, l2_normalize
from tasclib.errors import InputError, format_truncated_list
from tasclib.settings.groups import PAPER_MODEL, PRECOMPUTED
from tasclib.settings.plus import PLUS_MODEL
from tasclib.utils import progress
from tasclib.utils.storage import compute_file_digest, compute_source_digest, get_cache_directory

THUMBNAIL_SIZE = 12
_DECODING_SIZE = 64
_PAPER_WIDTH = 512
_CODE_KEY = compute_source_digest(__file__, pixels.__file__)


@dataclass(frozen=True, repr=False)
class EmbeddedImages:
    """The embeddings of the R readable images among those that were given."""

    names: list[Any]  # of all images: paths, or row indices of embeddings
    errors: dict[int, str]  # index in `names` -> the reason why it is unreadable
    embeddings: Tensor  # unit vectors [R, D]
    keys: list[str]  # [R], content keys

    @property
    def readable_indices(self) -> list[int]:
        """The index in `names` of each row of `embeddings`."""
        return [index for index in range(len(self.names)) if index not in self.errors]

    @property
    def paths(self) -> list[str]:
        """The path of each row of `embeddings`. Empty if embeddings were given."""
        return [name for index in self.readable_indices if isinstance(name := self.names[index], str)]

    @property
    def unreadable(self) -> dict[str, str]:
        """The reason for each unreadable path."""
        return {str(self.names[index]): reason for index, reason in sorted(self.errors.items())}

    def check_readable(self) -> None:
        """Raise `InputError` if any image is unreadable."""
        if self.errors:
            descriptions = (f"{path} ({reason})" for path, reason in self.unreadable.items())
            raise InputError(f"Can't read {format_truncated_list(descriptions)}")


def embed_images(encoder: ImageEncoder, images: readers.Images, width: int | None) -> EmbeddedImages:
    """Encode files, or normalize an array of embeddings after checking that it has `width` columns."""
    if isinstance(images, np.ndarray):
        _check_width(encoder, images.shape[1], width)
        return EmbeddedImages(list(range(len(images))), {}, l2_normalize(images), compute_embedding_keys(images))
    errors, key_by_index = {}, {}
    for index, path in enumerate(images):
        try:
            key_by_index[index] = compute_file_digest(path)
        except OSError as error:
            errors[index] = error.strerror or str(error)
    indices = list(key_by_index)
    embedded = embed_files(encoder, [images[index] for index in indices], list(key_by_index.values()))
    errors |= {indices[position]: reason for position, reason in embedded.errors.items()}
    keys = [key for index, key in key_by_index.items() if index not in errors]
    return EmbeddedImages(images, errors, embedded.vectors if keys else torch.zeros(0, width or 0), keys)


def _check_width(encoder: ImageEncoder, width: int, expected_width: int | None) -> None:
    if expected_width in (None, width):
        return
    message = f"The embeddings have {width} dimensions, where model={encoder.encoder.model!r} has {expected_width}."
    if width == _PAPER_WIDTH and encoder.encoder.model == PLUS_MODEL:
        message += f" If they come from the paper's CLIP, fit with TASC(model={PAPER_MODEL!r})."
    elif encoder.encoder.model != PRECOMPUTED:
        message += f" For features of another encoder, fit with TASC(model={PRECOMPUTED!r})."
    raise InputError(message)


def compute_thumbnails(images: EmbeddedImages) -> Tensor:
    """Return each readable file's tiny zero-mean thumbnail [R, 3 * THUMBNAIL_SIZE²], or no rows for embeddings.

    Resizing and recompression barely change a thumbnail, while they can change an embedding a lot.
    """
    store = VectorStore(get_cache_directory() / "thumbnails" / _CODE_KEY)
    path_by_key = dict(zip(images.keys, images.paths))
    thumbnails, computed = store.read(list(path_by_key)), {}
    with progress.create_progress_bar("Looking for copies", len(path_by_key) - len(thumbnails)) as bar:
        for key in path_by_key.keys() - thumbnails.keys():
            image = pixels.open_rgb(path_by_key[key], _DECODING_SIZE)
            values = torch.tensor(np.array(image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BICUBIC))).float()
            computed[key] = (values - values.mean()).flatten()
            bar.update()
    thumbnails |= store.write(computed)
    rows = [thumbnails[key] for key in images.keys if key in thumbnails]
    return torch.tensor(np.array(rows, np.float16)).view(-1, 3 * THUMBNAIL_SIZE**2)
