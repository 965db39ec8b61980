"""SigLIP's two transformers, rebuilt on the blocks of `towers` for speed."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from tasclib.embeddings import hub
from tasclib.embeddings.features import EMBEDDING, PATCH_MEAN
from tasclib.embeddings.linear import FrozenLinear
from tasclib.embeddings.towers import Block, Tower, has_plain_blocks
from tasclib.errors import InputError
from tasclib.utils import runtime

# The estimator's default encoder. Its revision is pinned, so its architecture is known without open_clip.
DEFAULT_WEIGHTS, DEFAULT_IMAGE_SIZE = "ViT-B-16-SigLIP2/webli", 224
_DEFAULT_REPOSITORY, _DEFAULT_HEAD_COUNT, _DEFAULT_NORM_EPS = "timm/ViT-B-16-SigLIP2", 12, 1e-6
_TRUNK_PREFIX = "visual.trunk."

_BLOCK_LAYERS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
_POOL_LAYERS = ("q", "kv", "proj", "norm", "mlp.fc1", "mlp.fc2")


class _TimmWeights:
    """The state dict of a timm ViT, from which layers are built without copying a tensor."""

    def __init__(self, tensors: Mapping[str, Tensor], norm_eps: float) -> None:
        self.tensors, self.norm_eps = tensors, norm_eps

    def make_linear(self, name: str) -> FrozenLinear:
        return FrozenLinear(self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def make_norm(self, name: str) -> nn.LayerNorm:
        norm = nn.LayerNorm(len(self.tensors[f"{name}.weight"]), self.norm_eps)
        norm.load_state_dict({kind: self.tensors[f"{name}.{kind}"] for kind in ("weight", "bias")})
        return norm

    def make_block(self, name: str, head_count: int, activation: nn.Module) -> Block:
        norms = self.make_norm(f"{name}.norm1"), self.make_norm(f"{name}.norm2")
        qkv = self.make_linear(f"{name}.attn.qkv")
        mlp = self.make_linear(f"{name}.mlp.fc1"), activation, self.make_linear(f"{name}.mlp.fc2")
        return Block(head_count, norms, (qkv.weight, qkv.bias), self.make_linear(f"{name}.attn.proj"), mlp)


class _AttentionPool(nn.Module):
    """timm's `AttentionPoolLatent`: one learned query attends to all tokens, and a residual MLP follows."""

    def __init__(self, weights: _TimmWeights, head_count: int, activation: nn.Module) -> None:
        super().__init__()
        self.head_count = head_count
        self.latent = nn.Parameter(weights.tensors["attn_pool.latent"])
        self.query, self.key_value, self.out, up, down = (
            weights.make_linear(f"attn_pool.{name}") for name in ("q", "kv", "proj", "mlp.fc1", "mlp.fc2")
        )
        self.mlp = nn.Sequential(weights.make_norm("attn_pool.norm"), up, deepcopy(activation), down)

    def forward(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` [B, L, W] into [B, W]."""
        projections = self.query(self.latent.expand(len(tokens), -1, -1)), *self.key_value(tokens).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for part in projections)
        pooled = self.out(F.scaled_dot_product_attention(q, k, v).flatten(1))
        return pooled + self.mlp(pooled)


class SiglipImageTower(Tower):
    """A ViT without a class token, read by attention pooling.

    Parameters
    ----------
    tensors
        The state dict of timm's `VisionTransformer`.
    head_count, norm_eps
        The number of attention heads, and the epsilon of every layer norm.
    activations
        The activation of the blocks, and that of the pooling layer.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], head_count: int, norm_eps: float, activations: tuple[nn.Module, nn.Module]
    ) -> None:
        weights, block_count = _TimmWeights(tensors, norm_eps), sum(name.endswith("qkv.weight") for name in tensors)
        blocks = (weights.make_block(f"blocks.{index}", head_count, activations[0]) for index in range(block_count))
        super().__init__(blocks, weights.make_norm("norm"))
        self.patch_weight = nn.Parameter(tensors["patch_embed.proj.weight"])
        self.patch_bias = nn.Parameter(tensors["patch_embed.proj.bias"])
        self.positions = nn.Parameter(tensors["pos_embed"])
        self.pool = _AttentionPool(weights, head_count, activations[1])

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Build the image tower of an open_clip model."""
        trunk = model.visual.trunk
        activations = trunk.blocks[0].mlp.act, trunk.attn_pool.mlp.act
        return cls(trunk.state_dict(), trunk.attn_pool.num_heads, trunk.norm.eps, activations)

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Return whether this class computes the image tower of the open_clip `model`."""
        trunk: Any = getattr(model.visual, "trunk", None)
        if type(trunk).__name__ != "VisionTransformer" or trunk.dynamic_img_size or model.visual.head.state_dict():
            return False
        layers = ["patch_embed.proj", "norm", *(f"attn_pool.{name}" for name in _POOL_LAYERS)]
        layers += [f"blocks.{index}.{name}" for index in range(len(trunk.blocks)) for name in _BLOCK_LAYERS]
        expected_names = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
        return (
            set(trunk.state_dict()) == expected_names | {"pos_embed", "attn_pool.latent"}
            and trunk.attn_pool.num_heads == trunk.blocks[0].attn.num_heads
        )

    def extract_features(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the unnormalized features [B, D] of `pixels` [B, 3, H, W] by name."""
        patches = F.conv2d(pixels, self.patch_weight, self.patch_bias, stride=self.patch_weight.shape[2:])
        penultimate, tokens = self.run_blocks(patches.flatten(2).mT + self.positions, None, None)
        with runtime.autocast(pixels.device, self.block_dtype):
            return {EMBEDDING: self.pool(tokens), PATCH_MEAN: penultimate.mean(1, dtype=torch.float32)}


class SiglipTextTower(Tower):
    """A transformer in which every token attends to every other, padding included, read at the last position."""

    def __init__(self, model: Any) -> None:
        text = model.text
        super().__init__(map(Block.from_open_clip, text.transformer.resblocks), text.ln_final)
        self.tokens = nn.Parameter(text.token_embedding.weight.detach())
        self.positions = nn.Parameter(text.positional_embedding.detach())
        self.projection = deepcopy(text.text_projection)

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Return whether this class computes the text tower of the open_clip `model`."""
        text = getattr(model, "text", None)
        return (
            text is not None
            and type(text).__name__ == "TextTransformer"
            and text.pool_type == "last"
            and text.attn_mask is None
            and text.cls_emb is None
            and not getattr(text, "use_pad_mask", False)
            and isinstance(text.text_projection, nn.Linear)
            and has_plain_blocks(text.transformer)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Encode padded token ids [B, L] into unnormalized embeddings [B, D]."""
        x = self.tokens[tokens] + self.positions
        last_indices = torch.full((len(x), 1), x.shape[1] - 1, device=x.device)
        _, output = self.run_blocks(x, None, last_indices)
        return self.projection(output[:, 0])


def load_default_image_tower() -> SiglipImageTower:
    """Build the image tower of `DEFAULT_WEIGHTS` from its memory-mapped file, without reading the text tower."""
    path = hub.fetch_file(_DEFAULT_REPOSITORY, hub.WEIGHT_FILENAMES[:1])
    try:
        with safe_open(path, "pt") as file:
            names = (name for name in file.keys() if name.startswith(_TRUNK_PREFIX))  # noqa: SIM118
            tensors = {name.removeprefix(_TRUNK_PREFIX): file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(f"Can't load {DEFAULT_WEIGHTS}: {error}. Delete {path} to download it again.") from error
    return SiglipImageTower(tensors, _DEFAULT_HEAD_COUNT, _DEFAULT_NORM_EPS, (nn.GELU(), nn.GELU()))


def preprocess_default_image(image: Image.Image) -> Tensor:
    """Resize an image to the square input of `DEFAULT_WEIGHTS`, and scale it to [-1, 1]. The result is [3, H, W]."""
    resized = image.resize((DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE), Image.Resampling.BICUBIC).convert("RGB")
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1).contiguous().div(255).sub_(0.5).div_(0.5)
