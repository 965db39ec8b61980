"""Make thumbnails for reports and notebooks."""

import base64
import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from tasclib.data.pixels import open_rgb
from tasclib.errors import InputError
from tasclib.utils import machine

THUMBNAIL_SIZE = 112  # pixels, on the longer side
_JPEG_QUALITY = 70


def make_thumbnail_url(path: Any, size: int = THUMBNAIL_SIZE) -> str:
    """Return a JPEG of at most `size` pixels a side as a data URL, or "" if `path` is not a readable image file."""
    if not isinstance(path, str):
        return ""
    try:
        image = open_rgb(path, size // 2)  # a large JPEG is then decoded at no less than 1.5 times `size`
    except InputError:
        return ""
    image.thumbnail((size, size))
    content = io.BytesIO()
    image.save(content, "jpeg", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def make_thumbnail_urls(paths: Iterable[Any], size: int = THUMBNAIL_SIZE) -> list[str]:
    """Apply `make_thumbnail_url` to `paths`, on all cores."""
    with ThreadPoolExecutor(machine.get_core_count()) as pool:
        return list(pool.map(lambda path: make_thumbnail_url(path, size), paths))


def attach_thumbnails(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each row whose `path` is readable as a dict, with its thumbnail's URL as `source` and its file `name`."""
    pairs = zip(rows.to_dict("records"), make_thumbnail_urls(rows.path))
    return [row | {"source": url, "name": Path(row["path"]).name} for row, url in pairs if url]
