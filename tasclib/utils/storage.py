"""Default directories, content digests, atomic writes and file locks."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from tasclib.errors import InputError, WriteError
from tasclib.utils.stopwatch import Stopwatch, add_reused_seconds
from tasclib.utils.syntax import summarize_source

PACKAGE = Path(__file__).resolve().parents[1]
ASSETS = PACKAGE / "assets"
CHECKOUT = PACKAGE.parent if (PACKAGE.parent / "notebooks" / "01_data_prep.ipynb").exists() else None
NOTEBOOKS = (CHECKOUT or PACKAGE) / "notebooks"


def get_cache_directory() -> Path:
    """Return the directory of recomputable files, which `TASC_CACHE` overrides."""
    return Path(os.environ.get("TASC_CACHE") or "~/.cache/tasclib").expanduser()


def get_data_directory() -> Path:
    """Return the directory of the benchmarks' images, which `TASC_DATA` overrides."""
    return Path(os.environ.get("TASC_DATA") or "~/.local/share/tasclib").expanduser()


def resolve_user_path(path: str | Path) -> Path:
    """Make `path` absolute, so that the docs' relative paths also work in the checkout's `notebooks/`.

    Jupyter starts kernels there. A path that exists there, or starts with "..", stays relative to it. Any other is
    relative to the checkout's root. In every other working directory, `path` is relative to that directory.
    """
    path = Path(path).expanduser()
    local_path = Path(os.path.abspath(path))
    if not CHECKOUT or Path.cwd() != NOTEBOOKS or path.is_absolute() or path.parts[:1] in ((), ("..",)):
        return local_path
    if local_path.exists() and (CHECKOUT / path).exists() and not local_path.samefile(CHECKOUT / path):
        raise InputError(f"{path} could be {local_path} or {CHECKOUT / path}. Give the absolute path, or remove one.")
    return local_path if local_path.exists() else CHECKOUT / path


def get_results_directory(directory: str | Path | None = None) -> Path:
    """Return `directory`, else the checkout's `results/` when working inside the checkout, else `./results`."""
    if directory:
        return resolve_user_path(directory).resolve()
    return (CHECKOUT if CHECKOUT and Path.cwd().is_relative_to(CHECKOUT) else Path.cwd()) / "results"


def compute_digest(*parts: Any) -> str:
    """Digest JSON values and NumPy arrays."""
    state = hashlib.sha256()
    for part in parts:
        if hasattr(part, "tobytes"):
            state.update(f"{part.shape}{part.dtype}".encode())
            state.update(part.tobytes())
        else:
            state.update(json.dumps([part], sort_keys=True).encode())
    return state.hexdigest()[:32]


def compute_file_digest(path: str | Path) -> str:
    """Digest a file's bytes, regardless of its name and timestamps."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def compute_cached_file_digest(path: Path) -> str:
    """Digest a file's bytes, reading it once per process unless it changes."""
    stat = path.stat()
    return _compute_version_digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=16)
def _compute_version_digest(path: Path, *version: int) -> str:
    return compute_file_digest(path)


def compute_source_digest(*files: str | Path) -> str:
    """Digest the code in Python `files`, ignoring comments, docstrings and formatting.

    Call it as the stage is imported, so that the digest describes the code that runs.
    """
    return compute_digest([summarize_source(Path(file).read_bytes()).digest for file in files])


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Make `directory`, and turn any failure to write in it into one line that names it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"Can't write in {directory}: {error.strerror or error}") from None


def check_writable(directory: Path) -> None:
    """Fail now if nothing can be written in `directory`."""
    with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory):
        pass


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write to; it replaces `path` only if the block completes."""
    partial = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    with translate_write_errors(path.parent):
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def acquire_file_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, waiting for any other process that does."""
    from filelock import FileLock  # imports asyncio, which `tasc --help` should not wait for

    lock = FileLock(path)
    with translate_write_errors(path.parent):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def list_complete_files(directory: Path, pattern: str) -> list[Path]:
    """List the files that match `pattern`, except the partial files of `atomic_write`."""
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def write_bytes(path: Path, content: bytes) -> None:
    """Write a whole file atomically."""
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON atomically."""
    write_text(path, json.dumps(value, allow_nan=False) + "\n")


def load_or_compute_json(path: Path, compute: Callable[[], Any]) -> Any:
    """Load the cached value at `path`, or compute and store it if the file is absent or damaged.

    A cache hit adds the original computation's time to any running `Stopwatch`.
    """
    with acquire_file_lock(path.with_suffix(".lock")):  # another process may be computing the same value
        try:
            entry = json.loads(path.read_bytes())
            add_reused_seconds(entry["seconds"])
            return entry["value"]
        except OSError, ValueError, KeyError, TypeError:
            pass
        with Stopwatch() as stopwatch:
            value = compute()
        write_json(path, {"value": value, "seconds": stopwatch.seconds})
        return value
