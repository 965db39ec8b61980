"""Convert a format 1 model's tensors to a current state, which then predicts exactly as that model did.

That model is the special case with no kernel, no priors, no hidden layer and no second network. Its score is
left as log-odds.
"""

import torch
from torch import Tensor

from tasclib.methods.model import State
from tasclib.methods.tasc_plus import constants, decision
from tasclib.methods.tasc_plus.choice import TERMS
from tasclib.methods.tasc_plus.evidence import FEATURES, VIEWS

# Format 1 read these from the code.
NAME_SCALE, PROTOTYPE_SCALE, BIAS = 50.0, 15.0, 3.25
_CONSTANTS = {"neighbours": 7, "fall_off": 4, "forgiven": 0.5}
_RENAMED = {
    "classes": "names",
    "mean": "target_mean",
    "anchors": "nodes",
    "typical": "typical_cosine",
    "pull": "neighbour_weight",
}
_UNCHANGED = ("nouns", "kinds", "name_fit", "source_margin", "metric", "centre", "prototypes")
_UNCHANGED_DECISION = ("threshold", "groups", "group_concepts")


def _make_weights(old_state: State) -> dict[str, Tensor]:
    """Express logits of 50 · name + 15 · prototype, and log-odds linear in the prototype and the text margin."""
    class_weights = torch.zeros(len(TERMS))
    class_weights[TERMS.index("smoothed name")] = NAME_SCALE
    class_weights[TERMS.index("smoothed prototype")] = PROTOTYPE_SCALE
    width = len(VIEWS) * len(FEATURES)
    linear_weights = torch.zeros(width)
    linear_weights[FEATURES.index("smoothed prototype")] = old_state["image_weight"]
    linear_weights[FEATURES.index("text margin")] = old_state["text_weight"]
    network = {
        "max_deviations": torch.tensor(torch.inf),
        "input_mean": torch.zeros(width),
        "input_scale": torch.ones(width),
        "linear_weights": linear_weights,
        "hidden_weights": torch.zeros(width, 0),
        "hidden_bias": torch.zeros(0),
        "output_weights": torch.zeros(0),
        "output_bias": BIAS - old_state["image_weight"].double() * old_state["level"].double(),
        "calibration": torch.tensor([1.0, 0.0]),
    }
    return decision.add_prefix(decision.FIRST, network) | {
        "name_accuracy": torch.tensor(1.0),
        "class_weights": class_weights,
        "score_is_probability": torch.tensor(False),
    }


def _make_placeholders(anchor_count: int, class_count: int, width: int) -> dict[str, Tensor]:
    """Make tensors of the right shapes for the stages that format 1 lacks. Their outputs have the weight zero."""
    shapes = {
        "images": (1, width),
        "kernel_metric": (width, 1),
        "points": (class_count + 1, 1),
        "source_dual": (class_count, class_count),
        "joint_dual": (class_count + 1, class_count),
        "joint_held_out": (1, class_count),
        "typical_distance": (),
        "smoothed_kernel": (anchor_count, class_count),
        "smoothed_features": (anchor_count, len(FEATURES)),
        "reference_features": (len(FEATURES),),
        "class_offsets": (class_count, len(FEATURES)),
    }
    shapes |= dict.fromkeys(("source_distance", "vote_cosine", "scarcity", "crowding", "best_cosine"), (class_count,))
    return {name: torch.zeros(shape) for name, shape in shapes.items()} | {
        "duplicate_cosine": torch.tensor(torch.inf),
        "reference_spread": torch.ones(len(FEATURES)),
        "most_votes": torch.ones(class_count),
        "source_sizes": torch.ones(class_count, dtype=torch.long),
        "anchor_classes": torch.zeros(anchor_count, dtype=torch.long),
    }


def migrate_format_1_state(old_state: State) -> dict[str, Tensor]:
    """Return the state that `tasc_plus.predict` takes."""
    state = constants.get_initial_state() | {name: torch.tensor(value) for name, value in _CONSTANTS.items()}
    state["copy_cosine"] = torch.tensor(1 - 1e-5, dtype=torch.float64)
    state |= {name: old_state[name] for name in (*_UNCHANGED, *_UNCHANGED_DECISION)}
    state |= {new_name: old_state[name] for name, new_name in _RENAMED.items()}
    class_count, width = old_state["classes"].shape
    images, margins = old_state["smoothed"].split([width, class_count], dim=1)
    state |= {"smoothed_images": images.clone(), "smoothed_margins": margins.clone()}
    return state | _make_weights(old_state) | _make_placeholders(len(images), class_count, width)
