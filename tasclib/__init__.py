"""Universal domain adaptation by target semantics clustering.

Data flows one way: `data` -> `embeddings` -> `search` -> `refinement` -> `scores` -> `experiments`
(records) -> `reports` (tables). `methods` assembles the middle stages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tasclib.config import Config
from tasclib.errors import InputError
from tasclib.settings.fields import Parameters, between, one_of

if TYPE_CHECKING:
    from tasclib.app.estimator import TASC
    from tasclib.reports.comparison import compare
    from tasclib.reports.frames import load_results

__all__ = ["TASC", "Config", "InputError", "Parameters", "between", "compare", "load_results", "one_of"]
# torch and pandas take seconds to import, and `tasc --help` should not wait for them.
_ON_FIRST_USE = {"TASC": "app.estimator", "compare": "reports.comparison", "load_results": "reports.frames"}


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(import_module(f"tasclib.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module 'tasclib' has no attribute {name!r}")
