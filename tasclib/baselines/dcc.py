"""DCC (Li et al., 2021): target clusters that agree with a source class are common, the others unknown."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasclib.baselines.layers import NECK_WIDTH, Bottleneck, apply_linear_layer, run_k_means
from tasclib.config import Config
from tasclib.embeddings.means import class_means
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch, Objective

CLUSTERING_INTERVAL = 200  # steps between clusterings
PATIENCE = 3  # numbers of clusters that may each score no better than the last, before the search stops
DISCREPANCY_WEIGHT, PROTOTYPE_TAU = 0.1, 0.1
RAMP_STEEPNESS, RAMP_STEPS = 3, 5_000  # of the prototype loss's weight


def match_clusters(
    source: Tensor, labels: Tensor, class_centres: Tensor, target: Tensor, centres: Tensor
) -> tuple[Tensor, float]:
    """Match `centres` [J, D] and `class_centres` [K, D] that are each other's nearest.

    Returns each cluster's class [J], or -1, and the pairs' mean consensus score.
    """
    cosines = centres @ class_centres.T
    nearest_class = cosines.argmax(1)
    matched = cosines.argmax(0)[nearest_class] == torch.arange(len(centres))
    # The share of each class's images nearest each cluster, and of each cluster's nearest each class
    to_cluster = class_means(
        F.one_hot((source @ centres.T).argmax(1), len(centres)).float(), labels, len(class_centres)
    )
    votes = F.one_hot((target @ class_centres.T).argmax(1), len(class_centres)).float()
    to_class = class_means(votes, (target @ centres.T).argmax(1), len(centres))
    scores = (to_cluster.T + to_class).gather(1, nearest_class[:, None])[matched] / 2
    return torch.where(matched, nearest_class, -1), float(scores.mean())


def compute_discrepancy(source: Tensor, target: Tensor, matched_count: int) -> Tensor:
    """Compute the CDD between groups [G, m, D], where group a is the same class on both sides."""
    group_count, group_size, _ = source.shape
    points = torch.cat([source, target]).flatten(0, 1)
    squares = points.square().sum(1)
    distances = (squares[:, None] + squares - 2 * points @ points.T).clamp_min(0)
    blocks = distances.view(2, group_count, group_size, 2, group_count, group_size).permute(
        0, 3, 1, 4, 2, 5
    )  # side, side, a, b, m, m
    diagonal = torch.arange(group_count)
    parts = torch.stack(
        torch.broadcast_tensors(
            blocks[0, 0, diagonal, diagonal][:, None], blocks[1, 1, diagonal, diagonal], blocks[0, 1]
        )
    )
    width = (parts.detach().sum((3, 4)).movedim(0, -1) @ torch.tensor([1.0, 1, 2])) / (
        2 * group_size * (2 * group_size - 1)
    )
    widths = 2.0 ** torch.arange(-2, 3) * width.clamp_min(1e-8)[..., None, None, None]
    kernels = (-parts[..., None] / widths).exp().sum(-1).mean((3, 4))
    gaps = kernels[0] + kernels[1] - 2 * kernels[2]
    between = (gaps.sum() - gaps.trace()) / (matched_count * (matched_count - 1)) if matched_count > 1 else 0
    return gaps.trace() / matched_count - between


def _sample_members(labels: Tensor, selected_labels: Tensor, size: int) -> Tensor:
    """Sample `size` rows with replacement for each of `selected_labels`, flattened."""
    counts, order = labels.bincount(), labels.argsort(stable=True)
    starts = counts.cumsum(0) - counts
    return order[
        starts[selected_labels, None] + (torch.rand(len(selected_labels), size) * counts[selected_labels, None]).long()
    ].flatten()


class Dcc(Objective):
    """The source loss, the discrepancy between matched groups, and the pull of the target's prototypes."""

    def __init__(self, problem: Problem, config: Config) -> None:
        super().__init__()
        self.problem = problem
        self.head_lr = config.head_lr_factor * config.lr
        self.warmup = config.source_only_steps
        self.groups, self.size = config.groups, config.group_size
        self.stride, self.max_clusters_per_class = config.cluster_stride, config.clusters_per_class
        self.cluster_counts: list[int] = []  # of clusters, by round
        self.neck = Bottleneck(problem.source.shape[1])
        self.classifier = nn.Linear(NECK_WIDTH, len(problem.classes))

    @torch.no_grad()
    def update_clusters(self) -> None:
        """Select the number of clusters, match them with classes, and reset the prototypes."""
        problem, neck = self.problem, self.neck.get_state()
        source, target = (
            F.normalize(apply_linear_layer(neck, "neck", side)) for side in (problem.source, problem.target)
        )
        class_centres = F.normalize(class_means(source, problem.labels, len(problem.classes)))
        has_converged = len(self.cluster_counts) > 1 and self.cluster_counts[-1] == self.cluster_counts[-2]
        first = self.stride if self.cluster_counts else len(class_centres)
        trials: list[tuple[float, Tensor, Tensor]] = []
        for start in (
            [self.prototypes]
            if has_converged
            else range(first, self.max_clusters_per_class * len(class_centres) + 1, self.stride)
        ):
            centres = F.normalize(run_k_means(target, start)[0])
            matches, score = match_clusters(source, problem.labels, class_centres, target, centres)
            trials.append((score, centres, matches))
            if len(trials) > PATIENCE and all(trials[-i][0] <= trials[-i - 1][0] for i in range(1, PATIENCE + 1)):
                trials = [trials[-PATIENCE - 1]]
                break
        _, centres, matches = max(trials, key=lambda entry: entry[0])
        self.prototypes: Tensor = centres
        self.cluster_counts.append(len(centres))
        self.assigned = (target @ centres.T).argmax(1)
        self.matches = torch.where(self.assigned.bincount(minlength=len(centres)) > self.size, matches, -1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        zero, steps_since_warmup = torch.zeros(()), batch.step - self.warmup
        ramp = math.exp(-RAMP_STEEPNESS * (1 - min(batch.step / RAMP_STEPS, 1)))
        if steps_since_warmup >= 0 and steps_since_warmup % CLUSTERING_INTERVAL == 0:
            self.update_clusters()
        return {
            "source": F.cross_entropy(self.classifier(self.neck(batch.source)), batch.labels),
            "paired": self._compute_paired_loss() if steps_since_warmup >= 0 and self.matches.max() >= 0 else zero,
            "prototypes": ramp * self._compute_prototype_loss() if steps_since_warmup >= 0 else zero,
        }

    def _compute_paired_loss(self) -> Tensor:
        common = (self.matches >= 0).nonzero()[:, 0]
        clusters = common[torch.randint(len(common), (self.groups,))]
        rows = _sample_members(self.problem.labels, self.matches[clusters], self.size)
        source = self.neck(self.problem.source[rows])
        target = self.neck(self.problem.target[_sample_members(self.assigned, clusters, self.size)])
        gap = compute_discrepancy(
            source.view(self.groups, self.size, -1), target.view(self.groups, self.size, -1), len(common)
        )
        return F.cross_entropy(self.classifier(source), self.problem.labels[rows]) + DISCREPANCY_WEIGHT * gap

    def _compute_prototype_loss(self) -> Tensor:
        nonempty_clusters = self.assigned.bincount().nonzero()[:, 0]
        rows = _sample_members(
            self.assigned, nonempty_clusters[torch.randint(len(nonempty_clusters), (self.groups,))], self.size
        )
        z, clusters = F.normalize(self.neck(self.problem.target[rows])), self.assigned[rows]
        means = F.normalize(class_means(z.detach(), clusters, len(self.prototypes)))
        agreement = (means * self.prototypes).sum(1, keepdim=True)
        updated = F.normalize(agreement * self.prototypes + (1 - agreement) * means)
        self.prototypes = torch.where(means.any(1, keepdim=True), updated, self.prototypes)
        return F.cross_entropy(z @ self.prototypes.T / PROTOTYPE_TAU, clusters)


def fit(problem: Problem, config: Config) -> Model:
    """Train the bottleneck and the classifier, clustering the target as it goes."""
    objective = Dcc(problem, config)
    refined = refine(problem, config, objective, balanced=False)
    if not objective.cluster_counts:
        objective.update_clusters()
    state = objective.neck.get_state() | objective.classifier.state_dict(prefix="classifier.")
    state |= {"prototypes": objective.prototypes, "matched": objective.matches >= 0}
    return Model(state, refined, info={"clusters": objective.cluster_counts})


def predict(state: State, features: Tensor) -> Prediction:
    """Reject unit `features` [N, D] whose nearest prototype is unmatched. The score is the matched ones' lead."""
    embeddings = apply_linear_layer(state, "neck", features)
    cosines, matched = F.normalize(embeddings) @ state["prototypes"].T, state["matched"]
    lead = cosines.masked_fill(~matched, -1).amax(1) - cosines.masked_fill(matched, -1).amax(1)
    logits = apply_linear_layer(state, "classifier", embeddings)
    return Prediction(logits.argmax(1), lead, lead < 0, logits=logits)
