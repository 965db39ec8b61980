"""The features of image files, cached by the files' contents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tasclib.embeddings.features import EMBEDDING
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.embeddings.store import VectorStore, l2_normalize
from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error
from tasclib.utils import progress
from tasclib.utils.storage import compute_digest, compute_file_digest, get_cache_directory

WRITE_BATCH_SIZE = 256  # images; an interrupted run encodes at most this many again


@dataclass(frozen=True)
class Embedded:
    """One feature of some files, and the errors of those that could not be read."""

    vectors: Tensor  # unit vectors [readable files, D], in the order of the paths
    errors: dict[int, str]  # the reason, by the index of each unreadable file

    def require_all(self, paths: Sequence[str]) -> Tensor:
        """Return the vectors, or raise an InputError that names the unreadable files among `paths`."""
        if self.errors:
            failures = (f"{paths[index]} ({reason})" for index, reason in self.errors.items())
            raise InputError(f"Can't read {format_truncated_list(failures)}")
        return self.vectors


def get_image_store(encoder: ImageEncoder) -> VectorStore:
    """Return the cache of this encoder's image features. An embedding's key is its file's digest."""
    return VectorStore(get_cache_directory() / "images" / encoder.key)


def embed_files(
    encoder: ImageEncoder, paths: Sequence[str], digests: Sequence[str] | None = None, feature: str = EMBEDDING
) -> Embedded:
    """Return one feature of each file. Files that the cache lacks are encoded, and all their features are cached.

    Parameters
    ----------
    encoder
        The image encoder.
    paths
        The image files.
    digests
        The files' digests, if the caller has them already.
    feature
        One of `encoder.feature_names`.
    """
    reasons: dict[str, str] = {}  # by digest
    digests = list(digests) if digests else [_compute_content_digest(path, reasons) for path in paths]
    keys = [_make_store_key(digest, feature) for digest in digests]
    store = get_image_store(encoder)
    vectors = store.read(keys)
    missing = {
        digest: path for digest, key, path in zip(digests, keys, paths) if key not in vectors and digest not in reasons
    }
    if missing:
        if feature not in encoder.feature_names:
            raise make_unknown_name_error(f"feature of {encoder.encoder.title}", feature, encoder.feature_names)
        pending: dict[str, Tensor] = {}
        with progress.create_progress_bar("Encoding images", len(missing)) as bar:
            results = zip(encoder.extract_file_features(list(missing.values())), missing)
            for count, (result, digest) in enumerate(results, 1):
                if isinstance(result, InputError):
                    reasons[digest] = str(result)
                else:
                    pending |= {_make_store_key(digest, name): vector for name, vector in result.items()}
                if count % WRITE_BATCH_SIZE == 0 or count == len(missing):
                    vectors |= store.write(pending)
                    pending = {}
                bar.update()
    rows = [vectors[key] for key in keys if key in vectors]
    errors = {index: reasons[digest] for index, digest in enumerate(digests) if digest in reasons}
    return Embedded(l2_normalize(rows if rows else np.empty((0, 0))), errors)


def _make_store_key(digest: str, feature: str) -> str:
    return digest if feature == EMBEDDING else f"{digest}/{feature}"


def _compute_content_digest(path: str, reasons: dict[str, str]) -> str:
    """Digest a file. If it can't be read, digest its path and add the reason to `reasons`."""
    try:
        return compute_file_digest(path)
    except OSError as error:
        reasons[compute_digest(path)] = error.strerror or str(error)
        return compute_digest(path)
