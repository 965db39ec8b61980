"""Stage 3: Universal Maximum Similarity and its components (Eq. 12-14, Appendix B). Higher means known."""

import math

from torch import Tensor

from tasclib.refinement.objective import compute_entropy


def compute_entropy_vectors(class_embeddings: Tensor, centre_embeddings: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """Compute ent^s [S] and ent^t [K], in [0, 1], from unit vectors W^s [S, D] and S^t [K, D]."""
    similarity = class_embeddings @ centre_embeddings.T
    return _compute_normalized_entropy(similarity, tau), _compute_normalized_entropy(similarity.T, tau)


def _compute_normalized_entropy(similarity: Tensor, tau: float) -> Tensor:
    option_count = similarity.shape[1]
    if option_count == 1:  # Eq. 12-13 give 0/0; with one option, a name either is that option or is not
        return (similarity[:, 0] < 1 - 1e-4).to(similarity.dtype)
    return (compute_entropy(similarity / tau) / math.log(option_count)).clamp(0, 1)


def compute_components(
    class_cosines: Tensor, centre_cosines: Tensor, ent_s: Tensor, ent_t: Tensor
) -> dict[str, Tensor]:
    """Compute the five scores [N] of Table 4 from the images' cosines to W^s [N, S] and to S^t [N, K]."""
    known, unknown = ((1 - ent_s) * class_cosines).amax(1), -(ent_t * centre_cosines).amax(1)
    return {
        "MS-t": -centre_cosines.amax(1),
        "MS-t w/ ent": unknown,
        "MS-s": class_cosines.amax(1),
        "MS-s w/ ent": known,
        "UniMS": known + unknown,
    }
