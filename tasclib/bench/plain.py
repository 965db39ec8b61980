"""Plain reference implementations of the optimised stages. Benchmarks time them, and tests compare with them."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tasclib.embeddings.clip import Clip
from tasclib.methods.tasc.search import Slots
from tasclib.problem import Pixels
from tasclib.refinement.augment import build_source_augmentation, build_target_augmentation
from tasclib.utils import runtime


class PlainSlots(Slots):
    """Eq. 8 as one batched product and softmax over all candidates."""

    def compare(self, active: np.ndarray, slot: int, nouns: Tensor | None) -> tuple[int, float, float]:
        others = self.centres[torch.from_numpy(active)]
        options = self.centres[slot][None] if nouns is None else self.bank[nouns]
        losses = []
        # Batches of a few hundred MB, since all candidates together may not fit in memory.
        for batch in options.split(max(1, 2**26 // (len(self.batch) * (len(others) + 1)))):
            losses.append(self._compute_loss(torch.cat([others.expand(len(batch), -1, -1), batch[:, None]], dim=1)))
        min_loss, best_index = torch.cat(losses).min(0)
        return int(best_index), float(min_loss), float(self._compute_loss(others))

    def _compute_loss(self, centres: Tensor) -> Tensor:
        log_p = ((centres / self.config.search_tau) @ self.batch.T).log_softmax(-2)  # [..., K, N]
        p = log_p.exp()
        return -log_p.mul_(p).sum(-2).mean(-1) - self.config.lambda_div * torch.special.entr(p.mean(-1)).sum(-1)


class _QVUpdate(nn.Module):
    """W_0 + BA on the q and v thirds of open_clip's fused projection."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.lora = nn.ParameterDict({name: weight.detach().cpu().clone() for name, weight in weights.items()})

    def forward(self, fused: Tensor) -> Tensor:
        q, v = (self.lora[f"{part}B"] @ self.lora[f"{part}A"] for part in "qv")
        return fused + torch.cat([q, torch.zeros_like(q), v])


class PlainLora(nn.Module):
    """Stock open_clip under autocast, with a copy of the adapters of `lora_towers`."""

    def __init__(self, clip: Clip, lora_towers: Any) -> None:
        super().__init__()
        self.clip, self.model = clip, deepcopy(clip.open_clip_model)
        self.weight_pairs: list[tuple[Tensor, Tensor]] = []  # each adapter weight with its copy
        towers = lora_towers.peft_model
        for tower, plain_tower in ((towers.image, self.model.visual), (towers.text, self.model)):
            for block, plain_block in zip(tower.blocks, plain_tower.transformer.resblocks):
                weights = {
                    projection + factor: getattr(getattr(block, projection), f"lora_{factor}")["default"].weight
                    for projection in "qv"
                    for factor in "AB"
                }
                update = _QVUpdate(weights)
                parametrize.register_parametrization(plain_block.attn, "in_proj_weight", update)
                self.weight_pairs += [(weight, update.lora[name]) for name, weight in weights.items()]
        self.to(clip.device)

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        """Return the unit features [N + P, D] of `pixels` [N, 3, H, W] and of open_clip's `tokens` [P, 77]."""
        with self.clip.autocast():
            features = torch.cat([self.model.encode_image(pixels), self.model.encode_text(tokens)])
        return F.normalize(features.float())


def augment_plainly(
    pixels: Sequence[Pixels], indices: Sequence[Tensor], image_size: int, strength: str, seed: int, step: int
) -> Tensor:
    """Compute one batch of `loader.load_batches`, decoding and resizing every file."""
    augmentations = build_source_augmentation(image_size, strength), build_target_augmentation(image_size)
    with runtime.fork_seeded_rng(runtime.derive_step_seed(seed + 1, step)):
        images = [
            randomize(resize(domain.open(index, image_size)))
            for (resize, randomize), domain, domain_indices in zip(augmentations, pixels, indices)
            for index in domain_indices[step].tolist()
        ]
    return torch.from_numpy(np.stack(images))
