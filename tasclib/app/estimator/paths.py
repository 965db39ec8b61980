"""The paths of a fitted model's images. No method sees them; they serve corrections and reports."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class ImagePaths:
    """`names` are paths as the user gave them, relative to `base`, or the row indices of embeddings."""

    names: list[Any]
    base: str

    def resolve_paths(self) -> list[Any]:
        """Return the names as paths that are valid in the working directory."""
        return self.names if self.base == os.getcwd() else [*map(self._make_absolute, self.names)]

    def find_index(self, name: Any) -> int | None:
        """Return an image's index. A path is relative to the working directory if it exists there, else to `base`."""
        if not isinstance(name, str):
            return self._index_by_name.get(name)
        if name.isdecimal() and int(name) in self._index_by_name:
            return self._index_by_name[int(name)]
        path = os.path.abspath(os.path.expanduser(name))
        return self._index_by_name.get(path if os.path.exists(path) else self._make_absolute(name))

    def _make_absolute(self, name: Any) -> Any:
        if not isinstance(name, str):
            return name
        return os.path.normpath(os.path.join(self.base, os.path.expanduser(name)))

    @cached_property
    def _index_by_name(self) -> dict[Any, int]:
        return {self._make_absolute(name): index for index, name in enumerate(self.names)}
