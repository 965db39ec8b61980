"""The weights that were fitted with labels. They ship as data, and notebook 12 refits them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tasclib.methods.tasc_plus.choice import TERMS
from tasclib.methods.tasc_plus.decision import FIRST, SECOND
from tasclib.methods.tasc_plus.evidence import FEATURES, VIEWS
from tasclib.utils.storage import ASSETS, atomic_write

WEIGHTS_FILE = ASSETS / "tasc_plus.safetensors"
ALL_SETS = "all"  # the fold that leaves no set out

# The class terms, features and views that go with each part that can be switched off.
_INPUTS_BY_PART = {
    "kernel": {"kernel", "smoothed kernel", "kernel gap", "joint kernel", "source density"},
    "density": {"joint kernel", "source density", "distance against target", "nearest source against any", "votes"},
    "priors": {"scarcity", "crowding"},
    "views": {"relative", "standardised", "neighbourhood", "class"},
}


def load_weights(left_out: str = "", path: Path = WEIGHTS_FILE) -> dict[str, Tensor]:
    """Load the weights that were fitted without the set `left_out`, or on all sets."""
    prefix = f"{left_out or ALL_SETS}/"
    return {key.removeprefix(prefix): value.clone() for key, value in load_file(path).items() if key.startswith(prefix)}


def save_weights(folds: Mapping[str, Mapping[str, Tensor]], path: Path) -> None:
    """Store the weights of each fold, under the name of the set that it leaves out or under `ALL_SETS`."""
    tensors = {
        f"{fold}/{name}": value.contiguous()
        for fold, fold_weights in folds.items()
        for name, value in fold_weights.items()
    }
    with atomic_write(path) as partial:
        save_file(tensors, partial)


def disable_parts(weights: Mapping[str, Tensor], disabled_parts: Collection[str]) -> dict[str, Tensor]:
    """Return the weights with `disabled_parts` masked. The others are not refitted to compensate."""
    dropped = {input_name for part in disabled_parts for input_name in _INPUTS_BY_PART.get(part, ())}
    term_mask = torch.tensor([term not in dropped for term in TERMS])
    input_mask = torch.tensor([not {view, feature} & dropped for view in VIEWS for feature in FEATURES])
    retained = {
        name: value for name, value in weights.items() if not ("context" in disabled_parts and name.startswith(SECOND))
    }
    retained["class_weights"] = weights["class_weights"] * term_mask
    retained[f"{FIRST}input_scale"] = weights[f"{FIRST}input_scale"] * input_mask
    if "share" in disabled_parts:
        _, max_threshold, saturation_share = weights["threshold_rule"]
        retained["threshold_rule"] = torch.stack([max_threshold, max_threshold, saturation_share])
    return retained
