"""Merging trained LoRA weights into CLIP, for inference and for export."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from tasclib.embeddings.clip import Clip
from tasclib.embeddings.weights import CONFIG_FILE
from tasclib.utils.storage import compute_digest, write_bytes, write_json

_LORA_A = re.compile(r"base_model\.model\.(image|text)\.blocks\.(\d+)\.([qv])\.lora_A\.weight")


@torch.no_grad()
def merge_lora(clip: Clip, adapter: Mapping[str, Tensor]) -> Clip:
    """Return a new encoder with W = W_0 + BA, given peft's state dictionary `adapter` with alpha equal to the rank.

    The sum is taken in float32 and only then cast to the encoder's dtype. Added to weights that are already in
    bfloat16, a small update would be rounded away.
    """
    merged = Clip(clip.encoder)
    merged.key = compute_digest(clip.key, *(adapter[name].numpy() for name in sorted(adapter)))
    merged.open_clip_model = model = deepcopy(clip.open_clip_model)
    for name, down in adapter.items():
        if match := _LORA_A.fullmatch(name):
            tower = model.visual if match[1] == "image" else model
            fused = tower.transformer.resblocks[int(match[2])].attn.in_proj_weight
            fused.chunk(3)["qkv".index(match[3])].add_(adapter[name.replace("lora_A", "lora_B")] @ down)
    return merged


def export_encoder(clip: Clip, directory: Path) -> None:
    """Write the weights and the configuration that open_clip loads as f"local-dir:{directory}".

    The configuration records the activation and the preprocessing, which a weights file alone cannot.
    """
    from tasclib.embeddings.checkpoints import get_architecture

    weights = {name: weight.cpu().contiguous() for name, weight in clip.open_clip_model.state_dict().items()}
    write_bytes(directory / "open_clip_model.safetensors", save(weights))
    settings = {"model_cfg": get_architecture(clip.encoder), "preprocess_cfg": asdict(clip.preprocessing)}
    write_json(directory / CONFIG_FILE, settings)
