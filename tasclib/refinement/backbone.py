"""The interface of the trainable encoders, and its implementation as adapters on cached embeddings."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasclib.problem import Problem

History = dict[str, list[float]]  # each loss term's value at every step


@dataclass(frozen=True)
class Refined:
    """The result of training the encoders."""

    adapter: dict[str, Tensor]  # the trained weights that inference needs
    target: Tensor  # unit features of the target images, [N, D]
    texts: Tensor | None  # unit features of the names, [names, D]
    history: History


class Backbone(nn.Module):
    """Trainable encoders of images and names."""

    device = torch.device("cpu")

    def load_inputs(self, source_ids: Tensor, target_ids: Tensor, start_step: int) -> Generator[Tensor]:
        """Yield each step's source images followed by its target images, from `start_step` on. Ids are [steps, B]."""
        raise NotImplementedError

    def forward(self, inputs: Tensor, step: int) -> tuple[Tensor, Tensor | None]:
        """Return the unit features of the images [images, D] and of the names [names, D], or None without names."""
        raise NotImplementedError

    def build_result(self, history: History) -> Refined:
        """Encode the whole target and the names with the trained weights."""
        raise NotImplementedError


def apply_adapter(vectors: Tensor, adapter: Mapping[str, Tensor]) -> Tensor:
    """Return normalize(z + z A B) for unit vectors z [N, D], or z itself if `adapter` is empty."""
    if not adapter:
        return vectors
    return F.normalize(torch.addmm(vectors, vectors @ adapter["down"].to(vectors), adapter["up"].to(vectors)))


def _create_adapter(width: int, rank: int) -> dict[str, nn.Parameter]:
    """Initialise A at random and B at zero, as LoRA does, so that the adapter starts as the identity."""
    if not rank:
        return {}
    down, up = (2 * torch.rand(width, rank) - 1) / width**0.5, torch.zeros(rank, width)
    return {"down": nn.Parameter(down), "up": nn.Parameter(up)}


class Adapters(Backbone):
    """A residual of rank `rank` on each tower's cached output. It runs on the CPU: a step is too small for a GPU."""

    def __init__(self, problem: Problem, names: Sequence[str], rank: int) -> None:
        super().__init__()
        width = problem.source.shape[1]
        self.problem = problem
        self.name_embeddings = problem.vocabulary.embed(names) if names else None
        self.image_adapter, self.text_adapter = _create_adapter(width, rank), _create_adapter(width, rank)
        self.trained = nn.ParameterList([*self.image_adapter.values(), *(self.text_adapter.values() if names else ())])

    def load_inputs(self, source_ids: Tensor, target_ids: Tensor, start_step: int) -> Generator[Tensor]:
        source, target = self.problem.source, self.problem.target
        for source_rows, target_rows in zip(source_ids[start_step:], target_ids[start_step:]):
            yield torch.cat([source.index_select(0, source_rows), target.index_select(0, target_rows)])

    def forward(self, inputs: Tensor, step: int = 0) -> tuple[Tensor, Tensor | None]:
        images = apply_adapter(inputs, self.image_adapter)
        if self.name_embeddings is None:
            return images, None
        return images, apply_adapter(self.name_embeddings, self.text_adapter)

    @torch.no_grad()
    def build_result(self, history: History) -> Refined:
        adapter = {name: weight.detach() for name, weight in self.image_adapter.items()}
        target, texts = self(self.problem.target)
        return Refined(adapter, target, texts, history)
