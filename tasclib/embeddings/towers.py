"""CLIP's two transformers, rebuilt from open_clip's weights for speed and for LoRA.

They compute what open_clip computes, with q and v as separate `nn.Linear` modules for peft to wrap,
QuickGELU as a SiLU with its scale folded into the weights, and the last block evaluated only at the
positions that are read. The same code serves inference and training.
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasclib.embeddings.features import EMBEDDING, PATCH_MEAN
from tasclib.embeddings.linear import FrozenLinear
from tasclib.embeddings.packing import Packed, compute_ancestor_mask
from tasclib.utils import runtime

_QUICK_GELU_SCALE = 1.702  # QuickGELU(x) = SiLU(1.702 x) / 1.702
_BLOCK_WEIGHT_NAMES = {"attn.in_proj_weight", "attn.in_proj_bias"} | {
    f"{layer}.{kind}"
    for layer in ("ln_1", "attn.out_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    for kind in ("weight", "bias")
}


class Block(nn.Module):
    """A pre-norm transformer block. `qkv` is the fused weight [3W, W] and bias [3W] of q, k and v."""

    def __init__(
        self,
        head_count: int,
        norms: tuple[nn.Module, nn.Module],
        qkv: tuple[Tensor, Tensor],
        out: nn.Linear,
        mlp: tuple[nn.Linear, nn.Module, nn.Linear],
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.ln_1, self.ln_2 = deepcopy(norms)
        weights, biases = qkv
        self.q, self.k, self.v = map(FrozenLinear, weights.chunk(3), biases.chunk(3), strict=True)
        self.out = FrozenLinear(out.weight, out.bias)
        up, activation, down = mlp
        is_quick_gelu = type(activation).__name__ == "QuickGELU"
        self.up, self.down = FrozenLinear(up.weight, up.bias), FrozenLinear(down.weight, down.bias)
        self.activation = _apply_silu if is_quick_gelu else deepcopy(activation)
        if is_quick_gelu:
            self.up = FrozenLinear(up.weight * _QUICK_GELU_SCALE, up.bias * _QUICK_GELU_SCALE)
            self.down = FrozenLinear(down.weight / _QUICK_GELU_SCALE, down.bias)

    @classmethod
    def from_open_clip(cls, block: Any) -> Self:
        """Convert one of open_clip's `ResidualAttentionBlock`s."""
        attention, mlp = block.attn, block.mlp
        qkv = attention.in_proj_weight, attention.in_proj_bias
        layers = mlp.c_fc, mlp.gelu, mlp.c_proj
        return cls(attention.num_heads, (block.ln_1, block.ln_2), qkv, attention.out_proj, layers)

    def forward(self, x: Tensor, mask: Tensor | None, output_indices: Tensor | None) -> Tensor:
        """Transform `x` [B, L, W] into [B, L, W], or [B, M, W] at `output_indices` [B, M]. `mask` is additive."""
        queries = context = self.ln_1(x)
        if output_indices is not None:
            rows = torch.arange(len(x), device=x.device)[:, None]
            x, queries = x[rows, output_indices], context[rows, output_indices]
            mask = None if mask is None else mask[rows, output_indices]
        q, k, v = (
            part.unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for part in (self.q(queries), self.k(context), self.v(context))
        )
        attended = _compute_attention(q, k, v, None if mask is None else mask[:, None])
        x = self.out(attended.transpose(1, 2).flatten(2)).add_(x)
        return self.down(self.activation(self.up(self.ln_2(x)))).add_(x)


def _apply_silu(x: Tensor) -> Tensor:
    return F.silu(x, inplace=not x.requires_grad)


def _compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    if q.device.type != "cpu" or q.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(q, k, v, mask)
    # In bfloat16 on a CPU, two plain products take under half the time of the fused kernel.
    logits = q.contiguous().mul_(q.shape[-1] ** -0.5) @ k.contiguous().mT
    return (logits if mask is None else logits.add_(mask)).softmax(-1) @ v


class Tower(nn.Module):
    """A stack of blocks and its final layer norm."""

    def __init__(self, blocks: Iterable[Block], norm: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.norm = deepcopy(norm)
        self.block_dtype = torch.float32

    def run_blocks(self, x: Tensor, mask: Tensor | None, output_indices: Tensor | None) -> tuple[Tensor, Tensor]:
        """Apply the blocks and the final norm to `x` [B, L, W], with an additive `mask` [B, L, L].

        Returns
        -------
        penultimate
            The input of the last block, [B, L, W].
        output
            In float32: [B, L, W], or [B, M, W] at the positions `output_indices` [B, M].
        """
        x, mask = x.to(self.block_dtype), None if mask is None else mask.to(self.block_dtype)
        *early_blocks, last_block = self.blocks
        # Autocast is for the float32 LoRA weights. All other tensors in the blocks have `block_dtype` already.
        with runtime.autocast(x.device, self.block_dtype):
            for block in early_blocks:
                x = block(x, mask, None)
            output = last_block(x, mask, output_indices)
        return x, self.norm(output.float())

    def move_to_device(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Freeze and move the tower. Only the blocks take `dtype`: the input layer is sensitive to rounding."""
        self.block_dtype = dtype
        self.blocks.to(dtype)
        return self.to(device).requires_grad_(False)


class ImageTower(Tower):
    """A ViT that is read at its class token."""

    def __init__(self, model: Any) -> None:
        visual = model.visual
        super().__init__(map(Block.from_open_clip, visual.transformer.resblocks), visual.ln_post)
        self.projection = nn.Parameter(visual.proj.detach())
        self.patches, self.ln_pre = deepcopy(visual.conv1), deepcopy(visual.ln_pre)
        self.class_embedding = nn.Parameter(visual.class_embedding.detach())
        self.positions = nn.Parameter(visual.positional_embedding.detach())

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Return whether this class computes the image tower of the open_clip `model`."""
        visual = model.visual
        return (
            type(visual).__name__ == "VisionTransformer"
            and visual.attn_pool is None
            and visual.pool_type == "tok"
            and has_plain_blocks(visual.transformer)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` [B, 3, H, W] into unnormalized embeddings [B, D]."""
        return self.extract_features(pixels)[EMBEDDING]

    def extract_features(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the unnormalized features [B, D] of `pixels` [B, 3, H, W] by name."""
        x = self.patches(pixels).flatten(2).mT
        x = self.ln_pre(torch.cat([self.class_embedding.expand(len(x), 1, -1), x], dim=1) + self.positions)
        class_token = x.new_zeros(len(x), 1, dtype=torch.long)
        penultimate, output = self.run_blocks(x, None, class_token)
        patch_mean = penultimate[:, 1:].mean(1, dtype=torch.float32)
        return {EMBEDDING: (output @ self.projection)[:, 0], PATCH_MEAN: patch_mean}


class TextTower(Tower):
    """A causal transformer that is read at its end token."""

    def __init__(self, model: Any) -> None:
        super().__init__(map(Block.from_open_clip, model.transformer.resblocks), model.ln_final)
        self.projection = nn.Parameter(model.text_projection.detach())
        self.tokens = nn.Parameter(model.token_embedding.weight.detach())
        self.positions = nn.Parameter(model.positional_embedding.detach())

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Return whether this class computes the text tower of the open_clip `model`."""
        return (
            type(model).__name__ == "CLIP"
            and model.text_pool_type == "argmax"
            and model.attn_mask is not None
            and isinstance(model.text_projection, Tensor)
            and has_plain_blocks(model.transformer)
        )

    def forward(self, packed: Packed) -> Tensor:
        """Encode packed prompts into unnormalized embeddings [prompts, D]."""
        device = self.tokens.device
        # On MPS, an asynchronous copy can outlive its source tensor.
        tokens, depths, end_indices, prompt_indices = (
            tensor.to(device, non_blocking=device.type == "cuda") for tensor in packed
        )
        x = self.tokens[tokens] + self.positions[depths]
        mask = torch.where(compute_ancestor_mask(depths), 0.0, -torch.inf)
        _, output = self.run_blocks(x, mask, end_indices)
        return (output @ self.projection).flatten(0, 1)[prompt_indices]

    def encode_padded(self, tokens: Tensor, end_indices: Tensor) -> Tensor:
        """Encode padded prompts into unnormalized embeddings [N, D], with static shapes and no host transfer.

        Parameters
        ----------
        tokens
            Token ids [N, L] on the tower's device. Those after the end token have no effect.
        end_indices
            The column of each end token, [N], on the same device.
        """
        prompt_count, length = tokens.shape
        x = self.tokens[tokens] + self.positions[:length]
        mask = x.new_full((length, length), -torch.inf).triu(1).expand(prompt_count, -1, -1)
        _, output = self.run_blocks(x, mask, end_indices[:, None])
        return output[:, 0] @ self.projection


def has_plain_blocks(transformer: Any) -> bool:
    """Return whether an open_clip transformer has only the layers that `Block` computes."""
    return all(
        type(block).__name__ == "ResidualAttentionBlock" and set(block.state_dict()) == _BLOCK_WEIGHT_NAMES
        for block in transformer.resblocks
    )
