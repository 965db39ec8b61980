"""Stage 2: the refinement loss (Eq. 11). Editing this file makes TASC's stored runs stale, so sweeps repeat them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.refinement.objective import Batch, Objective, compute_entropy
from tasclib.settings.methods import TascLossParameters


def compute_information_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compute L_ent and L_div of Eq. 6 from logits [..., N, K]."""
    mean_prediction = logits.softmax(-1).mean(-2)
    return compute_entropy(logits).mean(-1), (mean_prediction * mean_prediction.clamp_min(1e-30).log()).sum(-1)


class TascLoss(Objective):
    """Eq. 11: cross-entropy on the source, plus Eq. 6 on the target.

    Parameters
    ----------
    class_count : the number of leading rows of `Batch.texts` that are the source's class names, W^s.
    centre_indices : the rows of `Batch.texts` that are the target's centres, S^t.
    settings : `tau`, `label_smoothing`, `target_weight` and `lambda_div`.
    """

    centre_indices: Tensor

    def __init__(self, class_count: int, centre_indices: list[int], settings: TascLossParameters) -> None:
        super().__init__()
        self.class_count, self.settings = class_count, settings
        self.uses_target = settings.target_weight > 0
        self.register_buffer("centre_indices", torch.tensor(centre_indices))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted terms by name. The training loop minimises their sum."""
        assert batch.texts is not None
        settings, texts = self.settings, batch.texts / self.settings.tau
        source_logits = batch.source @ texts[: self.class_count].T  # [B, S]
        terms = {"source": F.cross_entropy(source_logits, batch.labels, label_smoothing=settings.label_smoothing)}
        if self.uses_target:
            entropy, diversity = compute_information_terms(batch.target @ texts[self.centre_indices].T)
            terms["entropy"] = settings.target_weight * entropy
            terms["diversity"] = settings.target_weight * settings.lambda_div * diversity
        return terms
