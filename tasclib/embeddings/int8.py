"""An image tower's linear layers in 8-bit integers, which a CPU multiplies twice as fast as floats.

Each token and each row of weights has a separate scale. A few large channels would make that scale coarse for all the
others, so inputs and weights are first rotated by one orthogonal matrix, which spreads them and leaves the product
unchanged (Ashkboos et al., QuaRot, 2024). Nothing is calibrated on images.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasclib.embeddings.linear import TYPICAL_ROW_COUNT
from tasclib.embeddings.towers import Tower

GROUP_SIZE = 32  # channels that are rotated together; larger groups cost more than they gain in accuracy
_MAX_INPUT_CODE = 126  # not 127, which rounding in bfloat16 could carry out of range
_MAX_WEIGHT_CODE = 63  # AVX2 adds pairs of products in 16 bits, which 8-bit weights would overflow
_ZERO_POINT = 128  # oneDNN takes inputs as unsigned bytes
_MIN_SCALE = 1e-20
_INTEGER_DTYPES = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


def has_kernels(device: torch.device) -> bool:
    """Return whether `device` has int8 kernels. Elsewhere the same integers are multiplied as floats."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


@dataclass(frozen=True)
class Quantised:
    """Rotated rows, as `codes` times `scales`."""

    codes: Tensor  # int8 [..., W]
    scales: Tensor  # [..., 1]

    def __getitem__(self, rows: Any) -> Quantised:
        return Quantised(self.codes[rows], self.scales[rows])


def _make_rotation() -> Tensor:
    """Return an orthogonal Hadamard matrix [GROUP_SIZE, GROUP_SIZE]. Random signs spread a constant input too."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = 2 * torch.randint(2, (GROUP_SIZE, 1), generator=torch.Generator().manual_seed(0)) - 1
    return signs * matrix / GROUP_SIZE**0.5


def _compute_max_magnitude(x: Tensor) -> Tensor:
    """Reduce [..., W] to [..., 1]. Positive floats have the order of their bits, and integers compare faster."""
    bits = x.abs().view(_INTEGER_DTYPES[x.dtype])
    return bits.amax(-1, keepdim=True).view(x.dtype)


class Quantiser(nn.Module):
    """Rotate each row, and round it to integers from -`max_code` to `max_code`."""

    rotation: Tensor

    def __init__(self, max_code: int = _MAX_INPUT_CODE) -> None:
        super().__init__()
        self.max_code = max_code
        self.register_buffer("rotation", _make_rotation())

    def forward(self, x: Tensor) -> Quantised:
        """Quantise `x` [..., W], where W is a multiple of `GROUP_SIZE`. The scales have the dtype of `x`."""
        rotated = (x.reshape(-1, GROUP_SIZE) @ self.rotation.to(x)).view(x.shape)
        scales = (_compute_max_magnitude(rotated) / self.max_code).clamp_min(_MIN_SCALE)
        codes = rotated.div_(scales).round_().to(torch.int8)
        return Quantised(codes, scales)


class Int8Linear(nn.Module):
    """A linear layer with quantised weights, for quantised inputs."""

    codes: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = Quantiser(_MAX_WEIGHT_CODE)(layer.weight.detach().float())
        self.register_buffer("codes", weight.codes)
        self.register_buffer("scales", weight.scales[:, 0])
        self.register_buffer("bias", layer.bias.detach())

    @cached_property
    def packed_weight(self) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(self.codes, [TYPICAL_ROW_COUNT, self.codes.shape[1]])

    def forward(self, x: Quantised) -> Tensor:
        """Map [..., inputs] to [..., outputs], in the dtype of the original layer."""
        product = (
            self.multiply_with_onednn(x.codes) if has_kernels(x.codes.device) else self.multiply_as_floats(x.codes)
        )
        return torch.addcmul(self.bias, product, x.scales, out=product)

    def multiply_as_floats(self, codes: Tensor) -> Tensor:
        """Multiply int8 `codes` [..., inputs] by the quantised weights, in floating point."""
        return F.linear(codes.float(), self.codes.float()).mul_(self.scales).to(self.bias.dtype)

    def multiply_with_onednn(self, codes: Tensor) -> Tensor:
        """Multiply int8 `codes` [..., inputs] by the quantised weights, with integer instructions."""
        unsigned = codes.view(torch.uint8) ^ _ZERO_POINT
        inputs = unsigned, 1.0, _ZERO_POINT
        weights = self.packed_weight, self.scales, torch.zeros_like(self.scales, dtype=torch.long)
        unscaled_output = 1.0, 0, self.bias.dtype
        no_bias = None
        no_activation: tuple[str, list[float], str] = "none", [], ""
        return torch.ops.onednn.qlinear_pointwise(*inputs, *weights, no_bias, *unscaled_output, *no_activation)


def supports_tower(tower: Tower) -> bool:
    """Return whether every layer's input width is a multiple of `GROUP_SIZE`."""
    layers = (module for module in tower.blocks.modules() if isinstance(module, nn.Linear))
    return all(layer.in_features % GROUP_SIZE == 0 for layer in layers)


def quantise_tower[TowerType: Tower](tower: TowerType) -> TowerType:
    """Replace the blocks' linear layers in place. All other layers, attention included, retain their dtype."""
    block: Any
    for block in tower.blocks:
        block.ln_1 = nn.Sequential(block.ln_1, Quantiser())  # once for q, k and v
        block.q, block.k, block.v = (Int8Linear(layer) for layer in (block.q, block.k, block.v))
        block.out = nn.Sequential(Quantiser(), Int8Linear(block.out))
        block.up = nn.Sequential(Quantiser(), Int8Linear(block.up))
        block.down = nn.Sequential(Quantiser(), Int8Linear(block.down))
    return tower
