"""GLC (Qu et al., 2023): train on the source, then adapt without it by global and local clustering."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score
from torch import Tensor, nn

from tasclib.baselines.layers import HEAD_LR, NECK_WIDTH, Bottleneck, apply_linear_layer, run_k_means
from tasclib.config import Config
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem
from tasclib.refinement.loop import refine
from tasclib.refinement.objective import Batch, Objective, compute_entropy
from tasclib.utils import runtime

RATIOS = (0.25, 0.5, 1, 2, 3)  # of target classes to source classes, to choose from
MIN_CONFIDENCE, NEIGHBOURS, LABEL_SMOOTHING = 0.75, 4, 0.1
ROUNDS, TSNE_IMAGES, THRESHOLD = 10, 1_000, 0.55


def estimate_cluster_ratio(z: Tensor, class_count: int) -> float:
    """Estimate the target classes per source class, by the best silhouette of `z` [N, D] in two t-SNE dimensions."""
    sample = z[torch.randperm(len(z))[:TSNE_IMAGES]].numpy()
    projected = TSNE(perplexity=min(30, len(sample) - 1), max_iter=500, random_state=0).fit_transform(sample)

    def compute_silhouette(ratio: float) -> float:
        cluster_count = min(max(int(ratio * class_count), 2), len(projected) - 1)
        return silhouette_score(projected, run_k_means(torch.from_numpy(projected), cluster_count)[1].numpy())

    return max(RATIOS, key=compute_silhouette)


def compute_global_targets(z: Tensor, p: Tensor, positive_count: int, cluster_count: int) -> Tensor:
    """Compute pseudo-labels [N, K] from features `z` [N, D] and predictions `p` [N, K].

    A row is one-hot if the image is nearer its best class's positives than any cluster of the rest, else uniform.
    """
    class_count, positive_cosines, negative_cosines, confidences = p.shape[1], [], [], []
    for order, column in zip(p.argsort(0, descending=True).T, p.T):
        positive_cosines.append(z @ F.normalize(z[order[:positive_count]].mean(0), dim=0))
        negative_cosines.append((z @ F.normalize(run_k_means(z[order[positive_count:]], cluster_count)[0]).T).amax(1))
        confidences.append(MIN_CONFIDENCE + (1 - MIN_CONFIDENCE) * column[order[:positive_count]].mean())
    best, label = torch.stack(positive_cosines, 1).max(1)
    known = torch.stack(confidences)[label] * best >= torch.stack(negative_cosines, 1).gather(1, label[:, None])[:, 0]
    return torch.where(known[:, None], F.one_hot(label, class_count).float(), 1 / class_count)


def compute_local_targets(z: Tensor, bank_z: Tensor, bank_p: Tensor) -> Tensor:
    """Average the stored predictions [B, K] of the four neighbours after the nearest, which is the image itself."""
    return bank_p[(z @ bank_z.T).topk(min(NEIGHBOURS + 1, len(bank_z))).indices[:, 1:]].mean(1)


class SourceStage(Objective):
    """Cross-entropy on the source, for the bottleneck and the classifier."""

    uses_target, head_lr = False, HEAD_LR

    def __init__(self, class_count: int, width: int) -> None:
        super().__init__()
        self.neck = Bottleneck(width)
        self.classifier = nn.utils.parametrizations.weight_norm(nn.Linear(NECK_WIDTH, class_count))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "source": F.cross_entropy(
                self.classifier(self.neck(batch.source)), batch.labels, label_smoothing=LABEL_SMOOTHING
            )
        }


class TargetStage(Objective):
    """The bottleneck learns global and local pseudo-labels; the classifier stays fixed."""

    def __init__(self, neck: Bottleneck, classifier: State, target: Tensor, config: Config) -> None:
        super().__init__()
        self.neck, self.classifier, self.target = neck, classifier, target
        self.weight, self.update_interval = config.global_weight, max(1, config.steps // ROUNDS)
        class_count = len(classifier["classifier.bias"])
        with runtime.limit_to_one_thread():
            expected = class_count * estimate_cluster_ratio(
                F.normalize(apply_linear_layer(neck.get_state(), "neck", target)), class_count
            )
        self.clusters, self.positives = max(int(expected), 2), max(1, int(len(target) / max(expected, 2)))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if batch.step % self.update_interval == 0:
            embeddings = apply_linear_layer(self.neck.get_state(), "neck", self.target)
            self.z, self.p = (
                F.normalize(embeddings),
                apply_linear_layer(self.classifier, "classifier", embeddings).softmax(1),
            )
            self.q = compute_global_targets(self.z, self.p, self.positives, self.clusters)
        embeddings, ids = self.neck(batch.target), batch.target_ids
        z, logits = F.normalize(embeddings.detach()), apply_linear_layer(self.classifier, "classifier", embeddings)
        local = compute_local_targets(z, self.z, self.p)
        self.z[ids], self.p[ids] = z, logits.detach().softmax(1)
        return {"global": self.weight * F.cross_entropy(logits, self.q[ids]), "local": F.cross_entropy(logits, local)}


def fit(problem: Problem, config: Config) -> Model:
    """Train on the source, then on the target alone."""
    source_stage = SourceStage(len(problem.classes), problem.source.shape[1])
    history = refine(problem, config, source_stage, balanced=False).history
    classifier = {
        "classifier.weight": source_stage.classifier.weight.detach(),
        "classifier.bias": source_stage.classifier.bias.detach(),
    }
    refined = refine(problem, config, TargetStage(source_stage.neck, classifier, problem.target, config))
    return Model(source_stage.neck.get_state() | classifier, replace(refined, history=history | refined.history))


def predict(state: State, features: Tensor) -> Prediction:
    """Classify unit `features` [N, D], and reject those whose normalized entropy is above THRESHOLD."""
    logits = apply_linear_layer(state, "classifier", apply_linear_layer(state, "neck", features))
    entropy = compute_entropy(logits) / math.log(max(logits.shape[1], 2))
    return Prediction(logits.argmax(1), -entropy, entropy > THRESHOLD, logits=logits)
