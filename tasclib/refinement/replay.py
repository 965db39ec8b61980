"""Replaying the towers' forward and backward passes as CUDA graphs, which removes the cost of launching kernels."""

import gc
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tasclib.errors import InputError


def is_replay_enabled(device: torch.device) -> bool:
    """Return whether training on `device` replays CUDA graphs, which `TASC_CUDA_GRAPHS=1` selects."""
    value = os.environ.get("TASC_CUDA_GRAPHS") or "0"
    if value not in ("0", "1"):
        raise InputError(f"TASC_CUDA_GRAPHS={value!r} must be 0 or 1")
    return device.type == "cuda" and value == "1"


def capture_cuda_graphs(module: nn.Module, sample_inputs: Sequence[Tensor]) -> Callable[..., Tensor]:
    """Return a differentiable function that replays `module` on inputs with the shapes of `sample_inputs`.

    `module` must return one tensor, and its parameters must only be updated in place afterwards. Each call's backward
    pass must precede the next call.
    """
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    input_count = len(sample_inputs)

    def call_module(*arguments: Tensor) -> Tensor:
        return functional_call(module, dict(zip(weights, arguments[input_count:])), arguments[:input_count])

    # The capture uses aliases of the weights. They share storage, so a replay copies nothing, but have their own
    # autograd nodes, so the weights' gradients do not accumulate on the capture's stream.
    aliases = [weight.detach().requires_grad_() for weight in weights.values()]
    arguments = (*(tensor.clone() for tensor in sample_inputs), *aliases)
    gc.collect()  # freeing an earlier graph during a capture would invalidate the capture
    with torch.cuda.device(sample_inputs[0].device):
        graphed: Any = torch.cuda.make_graphed_callables(call_module, arguments, allow_unused_input=True)

    def replay(*inputs: Tensor) -> Tensor:
        return graphed(*inputs, *weights.values()).clone()  # the next replay overwrites the graph's output

    return replay
