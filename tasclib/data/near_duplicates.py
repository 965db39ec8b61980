"""Find vectors that are copies of reference vectors, up to noise."""

import numpy as np

MAX_DISTANCE_RATIO, NEIGHBOUR_RANK = 0.45, 4
MAX_RELATIVE_DISTANCE = 0.4  # as a fraction of the candidate's length
ROUNDING_DISTANCE = 0.005  # likewise; a candidate this close to a reference needs no ratio test
_MAX_BLOCK_ELEMENTS = 2**24


def find_near_duplicates(candidates: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the `candidates` [N, D] that are near-duplicates of one of the `references` [M, D].

    A small distance alone does not identify a copy, since distinct images of some data sets are very similar. The
    nearest reference must also be much nearer than the one at `NEIGHBOUR_RANK`, as in Lowe's ratio test.
    """
    if not len(candidates) or not len(references):
        return np.zeros(len(candidates), dtype=bool)
    candidates, references = candidates.astype(np.float32), references.astype(np.float32)
    rank = min(NEIGHBOUR_RANK, len(references)) - 1
    reference_squares = np.square(references).sum(1)
    batch_size = max(1, _MAX_BLOCK_ELEMENTS // len(references))
    masks = []
    for start in range(0, len(candidates), batch_size):
        batch = candidates[start : start + batch_size]
        lengths = np.linalg.norm(batch, axis=1)
        offsets = np.partition(reference_squares - 2 * batch @ references.T, rank, axis=1)[:, : rank + 1]
        distances = np.sqrt(np.maximum(offsets + np.square(lengths)[:, None], 0))
        limits = np.minimum(MAX_DISTANCE_RATIO * distances[:, rank], MAX_RELATIVE_DISTANCE * lengths)
        masks.append(distances.min(1) <= np.maximum(limits, ROUNDING_DISTANCE * lengths))
    return np.concatenate(masks)
