"""Loading each step's augmented images, in worker processes if an accelerator consumes them.

Resized images and finished batches are shared between the processes through memory-mapped temporary files.
"""

import math
import pickle
import shutil
import tempfile
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loky import ProcessPoolExecutor
from PIL import Image
from torch import Tensor

from tasclib.problem import Pixels
from tasclib.refinement.augment import Augmentation, build_source_augmentation, build_target_augmentation
from tasclib.utils import machine, runtime
from tasclib.utils.storage import translate_write_errors, write_bytes

MAX_CACHE_BYTES = 2**31  # per domain
_MAX_DISK_FRACTION = 0.25  # of the temporary directory's free space, per domain
_MAX_CACHED_AREA = 2  # of a resized image, in units of image_size ** 2
_MAX_WORKER_COUNT = 12
_PREFETCH_STEPS_PER_WORKER = 2


class SharedArray:
    """A zero-initialised array in a sparse file. It is pickled by path, so other processes map the same memory."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: type) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        with translate_write_errors(path.parent), open(path, "wb") as file:
            file.truncate(max(1, math.prod(shape) * np.dtype(dtype).itemsize))

    @cached_property
    def array(self) -> np.ndarray:
        """This process's mapping of the file."""
        return np.asarray(np.memmap(self.path, self.dtype, "r+", shape=self.shape))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "array"}


class AugmentedImages:
    """One domain's images under an augmentation, with a bounded cache of the resized images in `directory`.

    The cache has a fixed-size slot for each of the first images, up to `MAX_CACHE_BYTES`. Other images, and those
    too large for a slot, are decoded at each use. Concurrent writers of a slot write identical bytes.
    """

    def __init__(self, pixels: Pixels, augmentation: Augmentation, image_size: int, directory: Path) -> None:
        self.pixels, self.augmentation, self.image_size = pixels, augmentation, image_size
        slot_bytes = _MAX_CACHED_AREA * image_size**2 * 3
        cache_bytes = min(MAX_CACHE_BYTES, int(_MAX_DISK_FRACTION * shutil.disk_usage(directory.parent).free))
        slot_count = min(len(pixels), cache_bytes // slot_bytes)
        self.slots = SharedArray(directory / "slots", (slot_count, slot_bytes), np.uint8)
        self.sizes = SharedArray(directory / "sizes", (slot_count, 2), np.int32)  # width and height; 0 if not cached

    def sample(self, index: int) -> Image.Image:
        """Return a random augmentation of the image at `index`."""
        return self.augmentation.randomize(self._load_resized(index))

    def _load_resized(self, index: int) -> Image.Image:
        slots, sizes = self.slots.array, self.sizes.array
        if index < len(slots):
            width, height = sizes[index].tolist()
            if width and height:
                return Image.frombytes("RGB", (width, height), slots[index])
        image = self.augmentation.resize(self.pixels.open(index, self.image_size))
        byte_count = image.width * image.height * 3
        if index < len(slots) and byte_count <= slots.shape[1]:
            slots[index, :byte_count] = np.frombuffer(image.tobytes(), np.uint8)
            sizes[index] = image.size  # written last, so that readers never see a partial slot
        return image


@dataclass(frozen=True)
class _BatchWriter:
    """Writes each step's images into a ring buffer. The random draws depend on `seed` and the step alone."""

    domains: Sequence[AugmentedImages]
    indices: Sequence[np.ndarray]  # [steps, B] for each domain
    seed: int
    batches: SharedArray  # [ring length, images, H, W, 3]

    def get_batch(self, step: int) -> np.ndarray:
        return self.batches.array[step % len(self.batches.array)]

    def write_batch(self, step: int) -> int:
        samples = [
            (domain, index) for domain, indices in zip(self.domains, self.indices) for index in indices[step].tolist()
        ]
        with runtime.fork_seeded_rng(runtime.derive_step_seed(self.seed + 1, step)):
            for output, (domain, index) in zip(self.get_batch(step), samples, strict=True):
                output[:] = np.asarray(domain.sample(index))
        return step


def get_worker_count(device: torch.device) -> int:
    """Return the number of loader processes. A CPU gets none, since they would take cores from the model."""
    return 0 if device.type == "cpu" else min(_MAX_WORKER_COUNT, machine.get_core_count() - 1)


def load_batches(
    pixels: Sequence[Pixels],
    indices: Sequence[Tensor],
    *,
    image_size: int,
    source_augmentation: str,
    seed: int,
    start_step: int,
    device: torch.device,
) -> Generator[Tensor]:
    """Yield each step's augmented source images followed by its target images, as uint8 [images, H, W, 3].

    Parameters
    ----------
    pixels : the source and the target images.
    indices : the source and the target image indices of every step, [steps, B] each.
    image_size : H and W.
    source_augmentation : "mild" or "strong".
    seed : the run's seed.
    start_step : the first step to yield.
    device : the device of the yielded tensors.
    """
    steps, worker_count = range(start_step, len(indices[0])), get_worker_count(device)
    augmentations = build_source_augmentation(image_size, source_augmentation), build_target_augmentation(image_size)
    image_count, ring_length = sum(part.shape[1] for part in indices), _PREFETCH_STEPS_PER_WORKER * worker_count + 1
    with tempfile.TemporaryDirectory(prefix="tasclib-", ignore_cleanup_errors=True) as directory:
        domains = [
            AugmentedImages(images, augmentation, image_size, Path(directory, name))
            for images, augmentation, name in zip(pixels, augmentations, ("source", "target"), strict=True)
        ]
        shape = ring_length, image_count, image_size, image_size, 3
        batches = SharedArray(Path(directory, "batches"), shape, np.uint8)
        writer = _BatchWriter(domains, [part.numpy() for part in indices], seed, batches)
        if not worker_count:
            for step in steps:
                yield copy_to_device(torch.from_numpy(writer.get_batch(writer.write_batch(step))), device)
            return
        # loky's workers never import the user's script. Those that multiprocessing spawns do, and each would then
        # start the same fit and block on its checkpoint's lock.
        writer_path = Path(directory, "writer")  # large initargs would fill a pipe and start the workers serially
        write_bytes(writer_path, pickle.dumps(writer))
        pool, write_batch = ProcessPoolExecutor(worker_count), partial(_write_in_worker, writer_path)
        try:
            pending: deque[Future[int]] = deque(pool.submit(write_batch, step) for step in steps[:ring_length])
            for step in steps:
                batch = copy_to_device(torch.from_numpy(writer.get_batch(pending.popleft().result())), device)
                if step + ring_length in steps:
                    pending.append(pool.submit(write_batch, step + ring_length))
                yield batch
        finally:
            pool.shutdown(kill_workers=True)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor, which may be overwritten on return. On CUDA the host does not wait for queued kernels."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, copy=True)


@cache
def _load_writer(path: Path) -> _BatchWriter:
    return pickle.loads(path.read_bytes())


def _write_in_worker(writer_path: Path, step: int) -> int:
    return _load_writer(writer_path).write_batch(step)
