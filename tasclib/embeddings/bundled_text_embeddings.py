"""Text embeddings that ship with the package, since they would take a laptop many minutes: the bank of WordNet's
nouns, and the names that the demo and the shipped data sets need. `tasclib.experiments.shipping` rebuilds them."""

from functools import cache
from pathlib import Path

import numpy as np

from tasclib.utils.storage import ASSETS, atomic_write

# The weights that have a bank, and the templates that it averages.
TEMPLATES = {"ViT-B-16-quickgelu/openai": "all", "ViT-B-16-SigLIP2/webli": "single"}
_RELATIVE_STEP = 0.72  # of the quantiser, in the components' median deviation; it gives a cosine of 0.997


def get_bank_path(weights: str) -> Path:
    """Return the path of the bank for `weights`. The file may not exist."""
    return ASSETS / "banks" / f"{weights.replace('/', '_')}.npz"


def get_names_path(weights: str) -> Path:
    """Return the path of the names for `weights`, embedded with the bank's templates. The file may not exist."""
    return get_bank_path(weights).with_suffix(".names.npz")


def write_names(path: Path, names: list[str], vectors: np.ndarray) -> None:
    """Store the names' vectors [names, D] in half precision, as the cache does."""
    with atomic_write(path) as partial_path:
        np.savez_compressed(partial_path, names=names, vectors=vectors.astype(np.float16))


@cache
def read_names(path: Path) -> dict[str, np.ndarray]:
    """Return each name's vector [D]."""
    with np.load(path) as file:
        return dict(zip(file["names"].tolist(), file["vectors"]))


def write_bank(path: Path, vectors: np.ndarray) -> None:
    """Store vectors [nouns, D] as rounded principal components, which compress to a few bits each."""
    mean = vectors.mean(0)
    variances, axes = np.linalg.eigh(np.cov(vectors, rowvar=False))
    step = _RELATIVE_STEP * np.sqrt(np.median(variances))
    axes = axes.astype(np.float16)
    codes = np.round((vectors - mean) @ axes.astype(np.float32) / step).astype(np.int16).T
    is_wide = np.abs(codes).max(1) > np.iinfo(np.int8).max
    arrays = {"wide": codes[is_wide], "narrow": codes[~is_wide].astype(np.int8)}
    with atomic_write(path) as partial_path:
        np.savez_compressed(
            partial_path, mean=mean, step=step, axes=np.hstack([axes[:, is_wide], axes[:, ~is_wide]]), **arrays
        )


def read_bank(path: Path) -> np.ndarray:
    """Return the vectors [nouns, D] that `write_bank` stored, to within its rounding."""
    with np.load(path) as file:
        codes = np.concatenate([file["wide"], file["narrow"]], dtype=np.float32)
        return codes.T @ (float(file["step"]) * file["axes"].astype(np.float32)).T + file["mean"]
