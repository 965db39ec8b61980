"""The cache of vectors: by key in SQLite, and whole matrices in files. A corrupt entry is a cache miss."""

import io
import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tasclib.utils.storage import acquire_file_lock, translate_write_errors, write_bytes

_TIMEOUT_SECONDS = 600  # for another process's transaction
_MAX_KEYS_PER_QUERY = 900  # old builds of SQLite take 999 at most
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class VectorStore:
    """Vectors by key. They are stored, and always returned, in half precision, so a hit equals a miss.

    For a cluster's shared file system, SQLite uses its rollback journal (write-ahead logging needs memory
    that only one host can share), a lock file serializes writers, no connection outlives its call, and
    each row has a checksum.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / "vectors.sqlite"

    def read(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the stored vectors [D] among `keys`."""
        if not self.path.exists():
            return {}
        rows = []
        try:
            with closing(sqlite3.connect(self.path, timeout=_TIMEOUT_SECONDS)) as database:
                for start in range(0, len(keys), _MAX_KEYS_PER_QUERY):
                    batch = keys[start : start + _MAX_KEYS_PER_QUERY]
                    query = f"SELECT key, vector, checksum FROM vectors WHERE key IN ({','.join('?' * len(batch))})"
                    rows += database.execute(query, batch).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in _CORRUPTION_CODES:
                self._delete_database()
            return {}
        valid_rows = (row for row in rows if isinstance(row[1], bytes) and zlib.crc32(row[1]) == row[2])
        return {key: np.frombuffer(content, np.float16) for key, content, _ in valid_rows}

    def write(self, vectors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Store vectors [D] in one transaction, and return them as `read` would."""
        half_vectors = {key: vector.half().numpy() for key, vector in vectors.items()}
        rows = [(key, half.tobytes(), zlib.crc32(half.tobytes())) for key, half in half_vectors.items()]
        if rows and not self._insert_rows(rows):
            self._delete_database()
            self._insert_rows(rows)
        return half_vectors

    def _insert_rows(self, rows: list[tuple[str, bytes, int]]) -> bool:
        """Insert `rows`, and return False if the database is corrupt."""
        with acquire_file_lock(self.path.with_suffix(".lock")), translate_write_errors(self.path.parent):
            try:
                with closing(sqlite3.connect(self.path, timeout=_TIMEOUT_SECONDS)) as database, database:
                    database.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector, checksum)")
                    database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode in _CORRUPTION_CODES:
                    return False
                raise OSError(str(error)) from error
        return True

    def _delete_database(self) -> None:
        with acquire_file_lock(self.path.with_suffix(".lock")), translate_write_errors(self.path.parent):
            self.path.unlink(missing_ok=True)


def read_matrix(path: Path) -> np.ndarray | None:
    """Return a cached array, or None if its file is absent, empty or truncated."""
    try:
        return np.load(path)
    except OSError, ValueError, EOFError:
        return None


def write_matrix(path: Path, matrix: np.ndarray) -> np.ndarray:
    """Cache an array, and return it."""
    content = io.BytesIO()
    np.save(content, matrix)
    write_bytes(path, content.getvalue())
    return matrix


def l2_normalize(vectors: np.ndarray | Sequence[np.ndarray]) -> Tensor:
    """Convert `vectors` [N, D] to float32 rows of unit length."""
    rows = torch.from_numpy(np.array(vectors, order="C")).float()
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp_min(1e-12))
