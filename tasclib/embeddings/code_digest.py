"""The digest of the code that computes an embedding."""

from pathlib import Path

from tasclib.utils.imports import find_import_closure
from tasclib.utils.storage import compute_source_digest

_COMPUTING_MODULES = ("tasclib.embeddings.", "tasclib.data.", "tasclib.utils.runtime")


def compute_embedding_code_digest(module_name: str, module_file: str) -> str:
    """Digest a module and the decoding and encoding modules that it imports, directly or not."""
    closure = find_import_closure({module_name: Path(module_file)}, lambda name: name.startswith(_COMPUTING_MODULES))
    return compute_source_digest(*(closure[name] for name in sorted(closure)))
