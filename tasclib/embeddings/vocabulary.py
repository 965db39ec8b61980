"""Names as text embeddings: exact prompt ensembles, and the bank of all candidate nouns."""

import random
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.config import Config
from tasclib.embeddings import bundled_text_embeddings, wordnet
from tasclib.embeddings import templates as prompts
from tasclib.embeddings.clip import Clip, load_clip
from tasclib.embeddings.code_digest import compute_embedding_code_digest
from tasclib.embeddings.store import VectorStore, l2_normalize, read_matrix, write_matrix
from tasclib.utils import progress
from tasclib.utils.storage import (
    acquire_file_lock,
    compute_cached_file_digest,
    compute_digest,
    get_cache_directory,
)

_CODE_DIGEST = compute_embedding_code_digest(__name__, __file__)
# Selected greedily for the closest match to the full ensemble on held-out nouns.
QUICK_TEMPLATES = ("a photo of a {}.", "a sketch of the {}.", "a photo of a nice {}.")
FITTED_NOUN_COUNT, RIDGE_PENALTY = 1_000, 0.3
_PROMPTS_PER_CHUNK = 24_000  # an interrupted run encodes at most this many again


class Vocabulary:
    """The text embeddings of one encoder.

    Parameters
    ----------
    clip
        The encoder.
    templates
        The name of a template set, or a custom list of templates.
    bank
        "exact" averages every template for each noun. "quick" approximates that average.
    nouns
        The candidate nouns. They default to WordNet's.
    """

    def __init__(
        self, clip: Clip, templates: str | Sequence[str], bank: str, nouns: Sequence[str] | None = None
    ) -> None:
        self.clip, self.template_set, self.mode = clip, templates, bank
        self.nouns = wordnet.load_nouns() if nouns is None else tuple(nouns)
        bank_path = bundled_text_embeddings.get_bank_path(clip.weights)
        names_path = bundled_text_embeddings.get_names_path(clip.weights)
        self.has_shipped_templates = templates == bundled_text_embeddings.TEMPLATES.get(clip.weights)
        self.shipped = bank_path if bank == "quick" and nouns is None and bank_path.exists() else None
        self.shipped_names = names_path if self.has_shipped_templates and names_path.exists() else None
        has_few_templates = (
            len(templates) <= len(QUICK_TEMPLATES) if not isinstance(templates, str) else templates == "single"
        )
        self.quick = bool(self.shipped) or (
            bank == "quick" and len(self.nouns) > FITTED_NOUN_COUNT and not has_few_templates
        )
        self.key = compute_digest(clip.key, templates, _CODE_DIGEST)
        file_digests = [compute_cached_file_digest(path) for path in (self.shipped, self.shipped_names) if path]
        self.bank_key = compute_digest(self.key, "\n".join(self.nouns), self.quick, file_digests)
        self.bank_file = get_cache_directory() / "banks" / self.bank_key / "bank.npy"

    @cached_property
    def templates(self) -> list[str]:
        """The templates, each with the placeholder `{}`."""
        return prompts.get_templates(self.template_set)

    def with_wordnet(self) -> Vocabulary:
        """Return a vocabulary with the same encoder and templates, over WordNet's nouns."""
        return self if self.nouns is wordnet.load_nouns() else Vocabulary(self.clip, self.template_set, self.mode)

    def compute_mean_embeddings(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """Return the mean of each name's unit prompt embeddings, [names, D], without caching it."""
        return self.clip.encode_ensembles(templates, names)

    def embed(self, names: Sequence[str]) -> Tensor:
        """Return the exact prompt ensemble of each name as a unit vector, [names, D].

        Each name is encoded alone, so that its last bits don't depend on which other names the cache lacked.
        """
        store, keys = VectorStore(get_cache_directory() / "names" / self.key), [compute_digest(name) for name in names]
        vectors = store.read(keys)
        shipped = bundled_text_embeddings.read_names(self.shipped_names) if self.shipped_names else {}
        vectors |= {key: shipped[name] for key, name in zip(keys, names) if name in shipped}
        missing = {key: name for key, name in zip(keys, names) if key not in vectors}
        with progress.create_progress_bar("Encoding names", len(missing)) as bar:
            for key, name in missing.items():
                # A concurrent process may have encoded the name since the first read.
                vectors |= store.read([key]) or store.write(
                    {key: F.normalize(self.compute_mean_embeddings([name], self.templates))[0]}
                )
                bar.update()
        return l2_normalize([vectors[key] for key in keys])

    @cached_property
    def bank(self) -> Tensor:
        """The unit vectors of all nouns, [nouns, D]. One process builds it while the others wait."""
        vectors = read_matrix(self.bank_file)
        if vectors is None:
            with acquire_file_lock(self.bank_file.with_suffix(".lock")):
                vectors = read_matrix(self.bank_file)
                if vectors is None:
                    vectors = self._build_bank()
        return l2_normalize(vectors)

    def get_fitted_indices(self) -> list[int]:
        """Return the indices of the nouns that the quick bank's correction is fitted on."""
        return sorted(random.Random(0).sample(range(len(self.nouns)), FITTED_NOUN_COUNT))

    def _build_bank(self) -> np.ndarray:
        vectors = self._build_quick_bank() if self.quick else self._encode_in_chunks(self.nouns, self.templates)
        stored = write_matrix(self.bank_file, F.normalize(vectors).half().numpy())
        for chunk in self.bank_file.parent.glob("chunk-*"):
            chunk.unlink()
        return stored

    def _build_quick_bank(self) -> Tensor:
        """Approximate the bank by the bundled one or by three templates, corrected by a ridge regression."""
        if self.shipped:
            approximation = torch.from_numpy(bundled_text_embeddings.read_bank(self.shipped))
            if self.has_shipped_templates:
                return approximation
        else:
            is_named_set, custom = isinstance(self.template_set, str), self.templates
            subset = QUICK_TEMPLATES if is_named_set else (custom[0], custom[len(custom) // 2], custom[-1])
            approximation = self._encode_in_chunks(self.nouns, subset)
        rows = self.get_fitted_indices()
        exact = F.normalize(self._encode_in_chunks([self.nouns[row] for row in rows], self.templates))
        residual = exact - approximation[rows]
        centred = approximation - approximation[rows].mean(0)
        x = centred[rows].double()
        weights = torch.linalg.solve(x.T @ x + RIDGE_PENALTY * torch.eye(x.shape[1]), x.T @ residual.double())
        return approximation + residual.mean(0) + centred @ weights.float()

    def _encode_in_chunks(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        chunk_size, chunks = max(1, _PROMPTS_PER_CHUNK // len(templates)), []
        with progress.create_progress_bar(f"Noun bank, {len(templates)} templates", len(names)) as bar:
            for start in range(0, len(names), chunk_size):
                chunk_names = names[start : start + chunk_size]
                path = self.bank_file.with_name(f"chunk-{compute_digest(chunk_names, templates)}.npy")
                chunk = read_matrix(path)
                if chunk is None:
                    chunk = write_matrix(path, self.compute_mean_embeddings(chunk_names, templates).numpy())
                chunks.append(torch.from_numpy(chunk))
                bar.update(len(chunk_names))
        return torch.cat(chunks)


_loaded: dict[object, Vocabulary] = {}


def load_vocabulary(
    config: Config, nouns: Sequence[str] | None = None, templates: Sequence[str] | None = None
) -> Vocabulary:
    """Return the vocabulary for these settings. The most recent one stays in memory, with its bank."""
    vocabulary = Vocabulary(load_clip(config.encoder), templates or config.templates, config.bank, nouns)
    identity = vocabulary.bank_file, vocabulary.clip.device
    if identity not in _loaded:
        _loaded.clear()
    return _loaded.setdefault(identity, vocabulary)
