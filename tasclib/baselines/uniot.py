"""UniOT (Chang et al., 2022): optimal transport finds the common classes and clusters the target."""

from typing import NamedTuple

import numpy as np
import ot
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasclib.baselines.layers import RAW_NORM, CosineHead, Heads, apply_linear_layer
from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch
from tasclib.utils import runtime

TAU, WEIGHT, POSITIVE = 0.1, 0.1, 0.7
EPSILON, MARGINAL = 0.01, 0.5
KAPPA = MARGINAL / (MARGINAL + EPSILON)
HIDDEN_WIDTH, PROJECTED_WIDTH = 2048, 256
SINKHORN_TAU, SINKHORN_ROUNDS = 0.05, 3
DETECTION_START = 100  # steps
_MASKED_COSINE = -2


class Transport(NamedTuple):
    """A solution of the transport from R rows to K classes."""

    plan: Tensor  # [R, K], summing to 1
    columns: Tensor  # the column scaling v
    total: float  # of the plan before it was normalised

    def get_confident_mask(self) -> Tensor:
        """Return a mask [R] of the rows where both the row and its class have more than a uniform share of the mass."""
        weight, label = self.plan.max(1)
        return (weight > 1 / len(self.plan)) & (self.plan.sum(0)[label] >= 1 / self.plan.shape[1])


def solve_transport(cosines: Tensor, marginal: Tensor, start: Tensor, tolerance: float = 1e-4) -> Transport:
    """Solve unbalanced transport for `cosines` [R, K] in float64, warm-started from the column scaling `start`."""
    cost, v = -cosines.double().numpy(), start.numpy()
    rows = np.full(len(cost), 1 / len(cost))
    u = (rows / (np.exp(-cost / EPSILON) @ v)) ** KAPPA
    plan, log = ot.unbalanced.sinkhorn_knopp_unbalanced(
        *(rows, marginal.numpy(), cost, EPSILON, MARGINAL),
        c=np.ones_like(cost),  # plain entropy, as in the POT that the authors used
        warmstart=(np.log(u), np.log(v)),
        stopThr=tolerance,
        log=True,
    )
    return Transport(torch.from_numpy(plan / plan.sum()), torch.from_numpy(np.exp(log["logv"])), plan.sum())


def append_filler_rows(z: Tensor, prototypes: Tensor, marginal: Tensor, start: Tensor) -> Tensor:
    """Return the cosines of `z` [N, 256], followed by filler rows that balance likely known and unknown images."""
    cosines = z @ prototypes.T
    surplus = 2 * int((cosines.amax(1) > POSITIVE).sum()) - len(z)
    if surplus >= 0:
        rows = torch.randint(len(z), (surplus,))
        return torch.cat([cosines, F.normalize(z[rows] + prototypes[cosines[rows].argmin(1)]) @ prototypes.T])
    confident = cosines[solve_transport(cosines, marginal, start).get_confident_mask()]
    return torch.cat([cosines, confident[torch.randint(len(confident), (-surplus,))]]) if len(confident) else cosines


def compute_balanced_assignment(cosines: Tensor) -> Tensor:
    """Run three Sinkhorn rounds on `cosines` [N, M], so that prototypes get equal mass and rows sum to 1."""
    q = (cosines / SINKHORN_TAU).exp()
    for _ in range(SINKHORN_ROUNDS):
        q = F.normalize(q / q.sum(0), p=1)
    return q


def compute_discovery_loss(logits: Tensor, q: Tensor) -> Tensor:
    """Compute L_pcd. Both arguments [2B, M] hold the anchors' rows, then their neighbours'."""
    (anchor_logits, neighbour_logits), (anchor_targets, neighbour_targets) = logits.chunk(2), q.chunk(2)
    local = (F.cross_entropy(anchor_logits, neighbour_targets) + F.cross_entropy(neighbour_logits, anchor_targets)) / 2
    return (F.cross_entropy(anchor_logits, anchor_targets) + local) / 2


def project_features(state: State, features: Tensor) -> Tensor:
    """Map unit `features` [N, D] through the projection head to unit vectors [N, 256]."""
    return F.normalize(
        apply_linear_layer(state, "out", apply_linear_layer(state, "hidden", RAW_NORM * features).relu())
    )


class UniOT(Heads):
    """The source loss, private class discovery and common class detection, over a queue of target images."""

    queue: Tensor
    queue_ids: Tensor
    marginal: Tensor
    columns: Tensor

    def __init__(self, class_count: int, target: Tensor, config: Config) -> None:
        super().__init__()
        self.momentum = config.marginal_momentum
        self.hidden = nn.Linear(target.shape[1], HIDDEN_WIDTH)
        self.out = nn.Linear(HIDDEN_WIDTH, PROJECTED_WIDTH)
        self.head = CosineHead(class_count, PROJECTED_WIDTH, TAU)
        self.clusters = CosineHead(config.target_prototypes, PROJECTED_WIDTH, TAU)
        length = max(1, config.queue_length // config.batch_size) * config.batch_size  # whole batches
        ids = torch.randperm(len(target))[torch.arange(length) % len(target)]
        self.register_buffer("queue", project_features(self.get_state(), target[ids]))
        self.register_buffer("queue_ids", ids)
        # As logarithms in float32, which every device holds; transport itself runs on the CPU.
        self.register_buffer("marginal", torch.zeros(class_count).log_softmax(0))
        self.register_buffer("columns", torch.zeros(class_count))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        z_source, z = project_features(dict(self.named_parameters()), torch.cat([batch.source, batch.target])).chunk(2)
        self.latest = z.detach()
        return {
            "source": F.cross_entropy(self.head(z_source), batch.labels),
            "discovery": WEIGHT * self._compute_discovery(z, batch.target_ids),
            "detection": WEIGHT * self._compute_detection(z) if batch.step > DETECTION_START else z.new_zeros(()),
        }

    def _sample_queue(self, count: int) -> Tensor:
        return self.queue[torch.randint(len(self.queue), (count,), device=self.queue.device)]

    def _compute_discovery(self, z: Tensor, ids: Tensor) -> Tensor:
        with torch.no_grad():
            queued = (z @ self.queue.T).masked_fill_(torch.isin(self.queue_ids, ids), _MASKED_COSINE)
            in_batch, in_queue = (z @ z.T).fill_diagonal_(_MASKED_COSINE).max(1), queued.max(1)
        neighbours = torch.where(
            (in_batch.values >= in_queue.values)[:, None], z[in_batch.indices], self.queue[in_queue.indices]
        )
        logits = self.clusters(torch.cat([z, neighbours, self._sample_queue(len(self.clusters.weight))]))
        return compute_discovery_loss(
            logits[: 2 * len(z)], compute_balanced_assignment(logits.detach() * TAU)[: 2 * len(z)]
        )

    def solve(self, z: Tensor, tolerance: float = 1e-4) -> Transport:
        """Transport projected images [N, 256], with their filler rows, to the source classes."""
        marginal, start = self.marginal.cpu().double().exp(), self.columns.cpu().double().exp()
        return solve_transport(
            append_filler_rows(z.cpu(), self.head.weight.detach().cpu(), marginal, start), marginal, start, tolerance
        )

    def _compute_detection(self, z: Tensor) -> Tensor:
        solution = self.solve(torch.cat([z.detach(), self._sample_queue(len(self.queue))]))
        self.columns.copy_(solution.columns.log().float())
        marginal = self.momentum * self.marginal.cpu().double().exp() + (1 - self.momentum) * solution.plan.sum(0)
        self.marginal.copy_(marginal.log().float())
        confident, labels = (
            solution.get_confident_mask()[: len(z)].to(z.device),
            solution.plan[: len(z)].argmax(1).to(z.device),
        )
        return (F.cross_entropy(self.head(z), labels, reduction="none") * confident).sum() / confident.sum().clamp_min(
            1
        )

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        start = batch.step * len(self.latest) % len(self.queue)
        rows = slice(start, start + len(self.latest))
        self.queue[rows], self.queue_ids[rows] = self.latest, batch.target_ids


def fit(problem: Problem, config: Config) -> Model:
    """Train, then transport the whole target once for the classes' scaling."""
    objective = UniOT(len(problem.classes), problem.target, config)
    refined = refine(problem, config, objective)
    state = objective.get_state()
    with runtime.limit_to_one_thread():
        final = objective.solve(torch.cat([project_features(state, part) for part in refined.target.split(4096)]), 1e-6)
    size = torch.tensor([len(final.plan), final.total], dtype=torch.float64)
    return Model(state | {"columns": final.columns, "size": size}, refined)


def predict(state: State, features: Tensor) -> Prediction:
    """Predict for unit `features` [N, D]. Given the column scaling, each row of the plan depends on its image alone."""
    row_count, total = state["size"]
    scaled = (project_features(state, features) @ state["head.weight"].T / EPSILON).exp() * state["columns"]
    plan = scaled * (row_count * scaled.sum(1, keepdim=True)) ** -KAPPA / total
    weight, closed = plan.max(1)
    return Prediction(closed, weight * row_count, weight <= 1 / row_count, logits=plan.log())
