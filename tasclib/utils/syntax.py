"""Parse Python source into a digest that ignores comments, docstrings and formatting, and into its imports."""

import ast
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_ignores"})


class Import(NamedTuple):
    """One imported name. `from ..a import b` has `module="a"`, `attribute="b"` and `level=2`."""

    module: str
    attribute: str = ""
    level: int = 0


class SourceSummary(NamedTuple):
    """The digest of a module's syntax tree, and the imports that it can execute."""

    digest: str
    imports: tuple[Import, ...]


@lru_cache(maxsize=512)
def summarize_source(source: bytes) -> SourceSummary:
    """Digest the syntax tree of `source` and list its imports. Invalid source is digested byte for byte."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        return SourceSummary(hashlib.sha256(source).hexdigest()[:32], ())
    digest = hashlib.sha256(_serialize_node(tree).encode()).hexdigest()[:32]
    return SourceSummary(digest, tuple(_find_imports(tree)))


def _serialize_node(node: Any) -> str:
    """Serialize a syntax tree. Unset fields are omitted, so those that a later Python adds change nothing."""
    if isinstance(node, list):
        return ",".join([_serialize_node(item) for item in node if not _has_no_effect(item)])
    if isinstance(node, ast.Constant):
        return f"Constant({node.value!a})"
    if isinstance(node, ast.AST):
        fields = [(name, getattr(node, name, None)) for name in node._fields if name not in _IGNORED_FIELDS]
        values = [f"{name}=[{_serialize_node(value)}]" for name, value in fields if value or value is False]
        return f"{type(node).__name__}({','.join(values)})"
    return ascii(node)


def _has_no_effect(node: Any) -> bool:
    """Return whether `node` is `pass`, or a bare literal such as a docstring."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _find_imports(node: ast.AST) -> Iterator[Import]:
    """Yield the imports at any depth, except those under `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (Import(alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (Import(node.module or "", alias.name, node.level) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
        for statement in node.orelse:
            yield from _find_imports(statement)
    else:
        for block in ("body", "orelse", "handlers", "finalbody", "cases"):
            for statement in getattr(node, block, ()):
                yield from _find_imports(statement)
