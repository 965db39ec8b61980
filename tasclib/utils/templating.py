"""HTML from the package's templates. Users' text is escaped."""

from functools import cache
from typing import Any

import jinja2

from tasclib.utils.storage import ASSETS


@cache
def _get_environment() -> jinja2.Environment:
    return jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)


def render_template(template: str, **values: Any) -> str:
    """Fill in a template from `assets/`."""
    return _get_environment().get_template(template).render(**values)
