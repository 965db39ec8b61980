"""A frozen linear layer that stores its weights in the layout that oneDNN multiplies fastest."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tasclib.utils import runtime

TYPICAL_ROW_COUNT = 1024  # a hint for the layout; any number of rows works


class FrozenLinear(nn.Linear):
    """A linear layer that packs its weights once. In bfloat16 on a CPU, `nn.Linear` repacks them on every call."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.weight, self.bias = (nn.Parameter(part.detach(), requires_grad=False) for part in (weight, bias))

    @cached_property
    def packed_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROW_COUNT)

    @cached_property
    def packed_transpose(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.T.contiguous(), TYPICAL_ROW_COUNT)

    def forward(self, input: Tensor) -> Tensor:
        is_eager_on_cpu = input.is_cpu and not torch.compiler.is_compiling()
        if is_eager_on_cpu and input.dtype == torch.bfloat16 and runtime.cpu_has_bfloat16():
            return _PackedLinearFunction.apply(input, self)
        return super().forward(input)


class _PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        context.layer = layer
        return torch.ops.mkldnn._linear_pointwise(x, layer.packed_weight, layer.bias, "none", [], "").detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        weight = context.layer.packed_transpose
        return torch.ops.mkldnn._linear_pointwise(gradients[0], weight, None, "none", [], ""), None
