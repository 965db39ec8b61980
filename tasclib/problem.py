"""A method's input. It holds neither the target's labels nor any paths, which would reveal them."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from tasclib.data.pixels import open_rgb
from tasclib.embeddings.features import EMBEDDING
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.embeddings.images import embed_files
from tasclib.embeddings.vocabulary import Vocabulary
from tasclib.errors import InputError
from tasclib.utils.storage import compute_digest


class Pixels:
    """The images of one domain, by row, for methods that train from pixels."""

    __slots__ = ("_files",)

    def __init__(self, files: Sequence[str]) -> None:
        self._files = tuple(files)

    def __len__(self) -> int:
        return len(self._files)

    def open(self, row: int, image_size: int) -> Image.Image:
        """Decode one image in RGB, at a resolution that suffices for a model input of `image_size` pixels."""
        return open_rgb(self._files[row], image_size)

    def embed(self, encoder: ImageEncoder, feature: str = EMBEDDING) -> Tensor:
        """Return one of `encoder.feature_names` for these images, as unit vectors [N, D]."""
        return embed_files(encoder, self._files, feature=feature).require_all(self._files)


@dataclass(frozen=True, repr=False)
class Problem:
    """Labelled source images and unlabelled target images. Their order is independent of their classes."""

    classes: list[str]  # the names of the source classes
    source: Tensor  # unit embeddings [source images, D]
    labels: Tensor  # [source images], indices into `classes`
    target: Tensor  # unit embeddings [target images, D]
    encoders: Vocabulary | ImageEncoder  # a vocabulary with its image encoder, or an image encoder alone
    source_pixels: Pixels | None = None  # None if only embeddings are available
    target_pixels: Pixels | None = None

    @property
    def image_encoder(self) -> ImageEncoder:
        """The encoder that computed `source` and `target`."""
        return self.encoders.clip if isinstance(self.encoders, Vocabulary) else self.encoders

    @property
    def has_text_encoder(self) -> bool:
        """Whether `vocabulary` is available."""
        return isinstance(self.encoders, Vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        """The text embeddings of names and nouns. Without a text encoder, this raises an InputError."""
        if not isinstance(self.encoders, Vocabulary):
            raise InputError(
                "This method reads problem.vocabulary, but the problem has no text encoder. "
                "Use a model with a text encoder, or a method that needs none, such as method='probe'."
            )
        return self.encoders

    def extract_feature(self, name: str) -> tuple[Tensor, Tensor]:
        """Return one of `image_encoder.feature_names` for the source and the target, as unit vectors [images, D].

        An image's features are cached together, so an image that has been embedded is not encoded again.
        """
        if name == EMBEDDING:
            return self.source, self.target
        if self.source_pixels is None or self.target_pixels is None:
            raise InputError(f"The feature {name!r} needs image files, but this problem has only embeddings.")
        return self.source_pixels.embed(self.image_encoder, name), self.target_pixels.embed(self.image_encoder, name)

    def compute_key(self) -> str:
        """Return a digest of the data, the encoder and the vocabulary."""
        encoder_key = self.vocabulary.bank_key if self.has_text_encoder else self.image_encoder.key
        return compute_digest(self.classes, encoder_key, self.source.numpy(), self.labels.numpy(), self.target.numpy())
