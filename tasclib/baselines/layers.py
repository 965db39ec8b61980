"""The layers and rules that several baselines share."""

import math

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor, nn

from tasclib.methods.model import Prediction, State
from tasclib.refinement.objective import Batch, Objective, compute_entropy

TAU = 0.05
HEAD_LR = 1e-2
NECK_WIDTH = 256
RAW_NORM = 10.0  # about the length of CLIP's features, for the layers that expect them unnormalised


class CosineHead(nn.Module):
    """Logits W n(f) / tau. `Heads` puts W's rows back to unit length after each step."""

    def __init__(self, class_count: int, width: int, tau: float = TAU) -> None:
        super().__init__()
        self.weight, self.tau = nn.Parameter(F.normalize(torch.randn(class_count, width))), tau

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.T / self.tau


class Heads(Objective):
    """An objective whose cosine heads keep unit rows."""

    head_lr: float | None = HEAD_LR

    def after_step(self, batch: Batch) -> None:
        """Renormalize the heads' rows."""
        for head in self.children():
            if isinstance(head, CosineHead):
                head.weight.div_(head.weight.norm(dim=1, keepdim=True))

    def get_state(self) -> dict[str, Tensor]:
        """Return the weights that `predict` needs."""
        return {name: weight.detach().cpu() for name, weight in self.named_parameters()}


def predict_by_entropy(state: State, features: Tensor) -> Prediction:
    """Classify unit `features` [N, D] with the cosine head called `head`. Reject an entropy of ln(K) / 2 or more."""
    logits = features @ state["head.weight"].T / TAU
    entropy = compute_entropy(logits)
    return Prediction(logits.argmax(1), -entropy, entropy >= math.log(logits.shape[1]) / 2, logits=logits)


class Bottleneck(nn.Module):
    """BatchNorm(Linear(f)), as in DCC and GLC."""

    def __init__(self, width: int, size: int = NECK_WIDTH) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(width, size), nn.BatchNorm1d(size)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.linear(RAW_NORM * features))

    @torch.no_grad()
    def get_state(self) -> dict[str, Tensor]:
        """Return the layer in evaluation mode as one affine map, for `apply_linear_layer`."""
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = (self.linear.bias - norm.running_mean) * gain + norm.bias
        return {"neck.weight": RAW_NORM * gain[:, None] * self.linear.weight, "neck.bias": bias}


def apply_linear_layer(state: State, layer: str, features: Tensor) -> Tensor:
    """Apply the affine `layer` in `state` to `features` [N, D]."""
    return F.linear(features, state[f"{layer}.weight"], state[f"{layer}.bias"])


def run_k_means(points: Tensor, start: int | Tensor) -> tuple[Tensor, Tensor]:
    """Return K-means centres and assignments. `start` is a count or initial centres; torch's generator seeds it."""
    cluster_count, init = (
        (min(start, len(points)), "k-means++") if isinstance(start, int) else (len(start), start.numpy())
    )
    seed = int(torch.randint(2**31 - 1, ()))
    estimator = KMeans(cluster_count, init=init, n_init=1, max_iter=100, random_state=seed).fit(points.numpy())
    return torch.from_numpy(estimator.cluster_centers_), torch.from_numpy(estimator.labels_).long()
