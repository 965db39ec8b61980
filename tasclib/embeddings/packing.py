"""Packing prompts so that a shared prefix is encoded once.

The text tower is causal, so prompts have the same hidden states along their common prefix. Sorted prompts form a
prefix tree. A row holds a part of that tree in depth-first order, with each token at the position of its depth and
attending to its ancestors alone. There is no padding between prompts.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_ROW_LENGTH = 96  # tokens; longer rows share more prefixes, and their attention costs more


class Packed(NamedTuple):
    """A batch of packed prompts."""

    tokens: Tensor  # [rows, L]
    depths: Tensor  # [rows, L]: each token's position in its prompts
    end_indices: Tensor  # [rows, M]: the columns at which a row's prompts end
    prompt_indices: Tensor  # [prompts]: each prompt's index in the flattened `end_indices`


def pack_tokens(tokens: Tensor, end_indices: Tensor) -> Packed:
    """Pack padded prompts. Equal prompts are encoded once.

    Parameters
    ----------
    tokens
        Token ids [N, L] on the CPU, with zeros after each end token.
    end_indices
        The column of each end token, [N].
    """
    sort_keys = tokens.numpy().astype(">u4").view(f"V{4 * tokens.shape[1]}")[:, 0]  # bytes sort as the ids do
    _, unique_indices, inverse_indices = np.unique(sort_keys, return_index=True, return_inverse=True)
    prompts, lengths = tokens.numpy()[unique_indices], end_indices.numpy()[unique_indices] + 1

    prefix_lengths = np.append(0, (prompts[1:] != prompts[:-1]).argmax(1))  # shared with the previous prompt
    row_starts = _find_row_starts(lengths, prefix_lengths)
    prefix_lengths[row_starts] = 0
    prompt_counts = np.diff(row_starts, append=len(prompts))
    token_counts = np.add.reduceat(lengths - prefix_lengths, row_starts)

    positions = np.arange(prompts.shape[1])
    is_stored = (positions >= prefix_lengths[:, None]) & (positions < lengths[:, None])
    end_columns = (lengths - prefix_lengths).cumsum() - 1 - (token_counts.cumsum() - token_counts).repeat(prompt_counts)
    flat_indices = np.flatnonzero(np.arange(prompt_counts.max()) < prompt_counts[:, None])
    return Packed(
        split_into_padded_rows(prompts[is_stored], token_counts),
        split_into_padded_rows(is_stored.nonzero()[1], token_counts),
        split_into_padded_rows(end_columns, prompt_counts),
        torch.from_numpy(flat_indices[inverse_indices]),
    )


def _find_row_starts(lengths: np.ndarray, prefix_lengths: np.ndarray) -> list[int]:
    """Fill rows greedily, and return the index of each row's first prompt, which is stored with its prefix."""
    cumulative_counts = (lengths - prefix_lengths).cumsum()
    limits = cumulative_counts - lengths + max(MAX_ROW_LENGTH, lengths.max())
    next_starts = cumulative_counts.searchsorted(limits, side="right").tolist()
    row_starts = [0]
    while (start := next_starts[row_starts[-1]]) < len(lengths):
        row_starts.append(start)
    return row_starts


def split_into_padded_rows(values: np.ndarray, row_lengths: np.ndarray) -> Tensor:
    """Split `values` [sum of row_lengths] into a zero-padded int64 matrix [rows, maximum of row_lengths]."""
    rows = np.zeros((len(row_lengths), row_lengths.max()), dtype=np.int64)
    rows[np.arange(rows.shape[1]) < row_lengths[:, None]] = values
    return torch.from_numpy(rows)


def compute_ancestor_mask(depths: Tensor) -> Tensor:
    """Return whether token i attends to token j, [rows, L, L], from `depths` [rows, L].

    j is i or an ancestor of i if i comes before the next token that is no deeper than j.
    """
    index = torch.arange(depths.shape[1], device=depths.device)
    ends_subtree = (index[:, None] > index) & (depths[:, :, None] <= depths[:, None, :])
    return (index[:, None] >= index) & (ends_subtree.cumsum(1, dtype=torch.int16) == 0)
