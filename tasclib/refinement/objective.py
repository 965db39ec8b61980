"""The interface between a method's loss and the training loop."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Batch:
    """The input of an objective in one training step."""

    step: int
    source: Tensor  # unit features [B, D]
    labels: Tensor  # [B]
    target: Tensor  # unit features [B, D], or [0, D] if `Objective.uses_target` is false
    target_ids: Tensor  # [B], row indices into `Problem.target`
    texts: Tensor | None  # unit features [names, D] of the `names` passed to `refine`, or None without names


class Objective(nn.Module):
    """A method's heads and loss. Keep all state in parameters and buffers, which checkpoints save.

    It always runs eagerly, outside any CUDA graph, so it may branch on values and call other libraries.

    Attributes
    ----------
    uses_target : whether batches include target images.
    head_lr : the learning rate of the objective's parameters, or None for the `lr` setting.
    """

    uses_target = True
    head_lr: float | None = None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar loss terms by name. The loop minimises their sum and records each."""
        raise NotImplementedError

    def after_step(self, batch: Batch) -> None:
        """Update state after the optimiser step. Gradients are disabled."""


def compute_entropy(logits: Tensor) -> Tensor:
    """Compute the entropy of the softmax over the last dimension (Eq. 3): [..., K] -> [...]."""
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)
