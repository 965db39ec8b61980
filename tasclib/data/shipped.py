"""The labels and embeddings that ship with the package: Office-31 and the samples, by the paper's CLIP."""

from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tasclib.data.benchmarks import BENCHMARKS, SAMPLES
from tasclib.data.catalogue import Catalogue, Domain
from tasclib.utils.storage import ASSETS, atomic_write

WEIGHTS = "ViT-B-16-quickgelu/openai"
NAMES = ("office31", "pacs", *SAMPLES)
_MAX_INT8 = np.iinfo(np.int8).max


def _get_path(name: str) -> Path:
    return ASSETS / "embeddings" / f"{name}.npz"


@cache
def load_catalogue(name: str) -> Catalogue:
    """Load the classes, labels and image digests of the data set `name`. The catalogue has no paths."""
    benchmark = (BENCHMARKS | SAMPLES)[name]
    with np.load(_get_path(name)) as file:
        domains = {
            domain: Domain(file[f"{domain}_digests"].astype(str).tolist(), file[f"{domain}_labels"].tolist(), None)
            for domain in benchmark.domains
        }
        return Catalogue(benchmark, file["classes"].tolist(), domains, published=name in BENCHMARKS)


@lru_cache(maxsize=4)
def load_vectors(name: str, domain: str) -> np.ndarray:
    """Load a domain's embeddings [N, D] in the catalogue's order. Their norms are approximately 1."""
    if len(parts := load_catalogue(name).benchmark.list_pooled_domains(domain)) > 1:
        return np.concatenate([load_vectors(name, part) for part in parts])
    with np.load(_get_path(name)) as file:
        stored = file[f"{domain}_vectors"]
        return stored * file[f"{domain}_step"] + file[f"{domain}_mean"] if stored.dtype == np.int8 else stored


def covers_catalogue(name: str, catalogue: Catalogue) -> bool:
    """Return whether the shipped embeddings of `name` are of exactly the images in `catalogue`."""
    return name in NAMES and catalogue.keys.items() <= load_catalogue(name).keys.items()


def write_embeddings(name: str, catalogue: Catalogue, embeddings: Mapping[str, np.ndarray]) -> None:
    """Store each domain's embeddings [N, D]: a sample's at 8 bits, and a published benchmark's as given."""
    arrays: dict[str, Any] = {"classes": catalogue.classes, "weights": WEIGHTS}
    for domain, images in catalogue.domains.items():
        stored = embeddings[domain]
        if name in SAMPLES:
            mean = stored.mean(0, dtype=np.float32)
            step = np.abs(stored - mean).max(0) / _MAX_INT8
            stored = np.round((stored - mean) / step).astype(np.int8)
            arrays |= {f"{domain}_mean": mean, f"{domain}_step": step}
        arrays[f"{domain}_vectors"] = stored
        arrays[f"{domain}_digests"] = np.array(images.digests, "S32")
        arrays[f"{domain}_labels"] = np.array(images.labels, np.uint8)
    with atomic_write(_get_path(name)) as partial:
        np.savez_compressed(partial, **arrays)
