"""The base class of image encoders: batching, threads and decoding around a model that loads on first use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tasclib.data.pixels import open_rgb
from tasclib.embeddings import precision
from tasclib.embeddings.features import EMBEDDING
from tasclib.embeddings.weights import compute_weights_key
from tasclib.errors import InputError
from tasclib.settings.groups import Encoder
from tasclib.utils import progress, runtime
from tasclib.utils.storage import compute_digest

# A CPU is fastest while a batch's activations stay in its cache. The int8 size applies to float32 activations.
_CPU_BATCH_SIZE, _CPU_INT8_BATCH_SIZE, _GPU_BATCH_SIZE = 4, 2, 128
_CPU_IMAGES_PER_THREAD, _MAX_DECODER_THREADS = 16, 16

type Forward = Callable[[Tensor], dict[str, Tensor]]


class ImageEncoder(ABC):
    """A model that maps an image to named unit feature vectors.

    Attributes
    ----------
    encoder
        The settings that select the model.
    weights
        The key of the weights, which is the same on every machine.
    precision
        The arithmetic of image encoding: "float32", "bfloat16" or "int8".
    key
        A digest of all that determines a feature: weights, preprocessing, device type, precision and code.
    """

    code_digest: ClassVar[str]

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.device, self.dtype = runtime.get_device(), runtime.get_dtype(encoder.precision)
        self.weights = compute_weights_key(encoder)
        self.precision = precision.resolve_precision(encoder)
        self.key = compute_digest(
            self.weights, encoder.preprocessing, self.device.type, self.precision, str(self.dtype), self.code_digest
        )
        is_int8_in_float32 = (self.precision, self.dtype) == ("int8", torch.float32)
        cpu_batch_size = _CPU_INT8_BATCH_SIZE if is_int8_in_float32 else _CPU_BATCH_SIZE
        self.image_batch_size = cpu_batch_size if self.device.type == "cpu" else _GPU_BATCH_SIZE

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features that one forward pass computes."""
        return (EMBEDDING,)

    @property
    @abstractmethod
    def image_size(self) -> int:
        """The side of the model's input, in pixels. Reading it loads the model."""

    @abstractmethod
    def preprocess(self, image: Image.Image) -> Tensor:
        """Resize and normalize an image into the model's input [3, H, W]."""

    @abstractmethod
    def _load_forward(self) -> Forward:
        """Return the function from pixels [B, 3, H, W] on the device to unnormalized features [B, D] by name."""

    def _log_loading(self) -> None:
        progress.log_once(f"Encoding with {self.encoder.title} on {self.device}/{self.precision}")

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the mixed-precision context in which a float32 model runs."""
        return runtime.autocast(self.device, self.dtype)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Return the unit embeddings [N, D] of `pixels` [N, 3, H, W], on the CPU."""
        return self.extract_pixel_features(pixels)[EMBEDDING]

    def encode_files(self, paths: Sequence[str]) -> Iterator[Tensor | InputError]:
        """Yield each file's unit embedding [D], or the error that decoding it raised."""
        for result in self.extract_file_features(paths):
            yield result if isinstance(result, InputError) else result[EMBEDDING]

    def extract_pixel_features(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the unit features [N, D] of `pixels` [N, 3, H, W] by name, on the CPU.

        Every batch is padded to one size. Kernels are selected by shape, so the last bits of an image's features
        would otherwise depend on the number of images.
        """
        batches = list(pixels.to(self.device).split(self.image_batch_size))
        batches[-1] = F.pad(batches[-1], (0, 0, 0, 0, 0, 0, 0, -len(pixels) % self.image_batch_size))
        forward = torch.no_grad()(self._load_forward())
        outputs = runtime.map_on_cores(forward, batches) if self.device.type == "cpu" else [*map(forward, batches)]
        features = {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}
        return {name: F.normalize(values[: len(pixels)].float(), dim=1).cpu() for name, values in features.items()}

    def extract_file_features(self, paths: Sequence[str]) -> Iterator[dict[str, Tensor] | InputError]:
        """Yield each file's unit features [D] by name, or the error that decoding it raised. Memory is bounded."""
        image_size, thread_count = self.image_size, torch.get_num_threads()
        chunk_size = _CPU_IMAGES_PER_THREAD * thread_count if self.device.type == "cpu" else self.image_batch_size

        def load_pixels(path: str) -> Tensor | InputError:
            try:
                return self.preprocess(open_rgb(path, image_size))
            except InputError as error:
                return error

        with ThreadPoolExecutor(min(_MAX_DECODER_THREADS, thread_count)) as pool:
            prefetched = pool.map(load_pixels, paths[:chunk_size])
            for start in range(chunk_size, len(paths) + chunk_size, chunk_size):
                chunk = list(prefetched)
                prefetched = pool.map(load_pixels, paths[start : start + chunk_size])
                if self.device.type == "cpu":  # concurrent decoding would stall the encoder's threads
                    prefetched = iter(list(prefetched))
                decoded = [item for item in chunk if isinstance(item, Tensor)]
                features = self.extract_pixel_features(torch.stack(decoded)) if decoded else {}
                rows = (dict(zip(features, vectors)) for vectors in zip(*features.values()))
                yield from (next(rows) if isinstance(item, Tensor) else item for item in chunk)


_loaded: dict[tuple[str, torch.device], Any] = {}


def reuse_loaded_encoder[EncoderType: ImageEncoder](encoder: EncoderType) -> EncoderType:
    """Return the encoder in memory if it has the key and device of `encoder`. Otherwise `encoder` replaces it."""
    if (encoder.key, encoder.device) not in _loaded:
        _loaded.clear()
    return _loaded.setdefault((encoder.key, encoder.device), encoder)
