"""Resolving an encoder's `precision` setting on this machine."""

import torch

from tasclib.embeddings import int8
from tasclib.settings.groups import Encoder
from tasclib.utils import runtime

# The weights for which results/tables/table_precision.md shows that int8 preserves the scores.
CHECKED_IN_INT8 = ("ViT-B-16-SigLIP2/webli",)


def resolve_float_precision(encoder: Encoder) -> str:
    """Return the dtype of text encoding, of training and around int8 products: "bfloat16" or "float32"."""
    return str(runtime.get_dtype(encoder.precision)).removeprefix("torch.")


def resolve_precision(encoder: Encoder) -> str:
    """Return the arithmetic of image encoding: "bfloat16", "float32" or "int8"."""
    is_checked = f"{encoder.model}/{encoder.pretrained}" in CHECKED_IN_INT8
    has_matrix_units = torch.cpu._is_amx_tile_supported()  # with them, bfloat16 products are not the main cost
    is_faster = int8.has_kernels(runtime.get_device()) and not has_matrix_units
    if encoder.precision == "int8" or (encoder.precision == "auto" and is_checked and is_faster):
        return "int8"
    return resolve_float_precision(encoder)


def pin_precision(encoder: Encoder) -> str:
    """Return a `precision` that preserves the current choice between int8 and floating point on any machine."""
    if encoder.precision != "auto":
        return encoder.precision
    return "int8" if resolve_precision(encoder) == "int8" else "float"
