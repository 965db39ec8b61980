"""The constants of prediction. A fit copies them into the state, so a saved model does not depend on this file."""

import torch
from torch import Tensor

COPY_COSINE = 1 - 1e-5  # above this, two unit vectors differ only by rounding

CONSTANTS = {
    # The graph
    "copy_cosine": COPY_COSINE,
    "neighbours": 7,
    "neighbour_weight": 1.0,  # of a close neighbour, where the image itself weighs 1
    "fall_off": 4,  # the power by which that weight falls below the typical nearest-neighbour cosine
    # The words
    "forgiven": 0.5,  # the fraction of a name's offset on the source that is subtracted for a target image
    # Distances and votes
    "nearest": 3,  # the images in a mean distance, and the votes of a source image
    "min_distance": 0.02,
    "vote_softness": 0.03,  # in cosine
    "min_votes": 0.02,  # as a fraction of the maximum over the anchors
    # The networks' inputs
    "large_class": 20,  # more images than this make a class's measures no more reliable
    "max_name_gap": 0.1,
    "min_logit_gap": 0.5,
    "max_log_odds": 6.0,  # of the first network, as the second sees them
}


def get_initial_state() -> dict[str, Tensor]:
    """Return the constants as tensors, which every state starts from."""
    return {name: torch.tensor(value) for name, value in CONSTANTS.items()}
