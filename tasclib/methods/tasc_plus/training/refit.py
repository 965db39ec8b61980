"""Fit the weights of TASC+ in sequence: the class terms, the two networks, the threshold rule and the reliability."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.methods.tasc_plus import choice, context, decision, evidence, reliability
from tasclib.methods.tasc_plus.notices import RARE_UNKNOWN
from tasclib.methods.tasc_plus.training.measuring import MeasuredEpisode
from tasclib.methods.tasc_plus.weights import ALL_SETS
from tasclib.scores.metrics import compute_blind_score
from tasclib.utils import progress

Weights = dict[str, Tensor]


class NetworkSettings(NamedTuple):
    """The size and the training schedule of one network."""

    hidden_units: int
    steps: int
    input_noise: float  # in standard deviations of each input
    penalty: float  # on the squared weights
    balance: float  # 1 draws as many known as unknown images from a task that has both, and 0 draws them as they come


FIRST_SETTINGS, SECOND_SETTINGS = (
    NetworkSettings(48, 1_500, 0.2, 3e-4, 1.0),
    NetworkSettings(24, 1_200, 0.15, 2e-4, 0.5),
)
MISCLASSIFIED_WEIGHT = 0.1  # of a known image whose likeliest class is wrong: to reject it loses nothing
BATCH_SIZE, LEARNING_RATE = 512, 0.01
ROWS_PER_EPISODE, SMALL_EPISODE_SIZE = 128, 40  # a target with fewer images than the second gives half the rows
CANDIDATE_CLASS_COUNT = 5  # the classes in each row of the class weights' loss, with the true one
CLASS_PENALTY, RELIABILITY_PENALTY = 1e-4, 1e-4
# The threshold's rule is the best of these (minimum, maximum, saturation share).
RULES = torch.tensor(list(product((0.3, 0.4), (0.5, 0.6, 0.7), (0.25, 0.35))))
MAX_DEVIATIONS = 5.0  # an input counts for no more than this many standard deviations
_LBFGS_STEPS = 60
_EPSILON = 1e-6


def minimise_loss(compute_loss: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """Find the minimum [size] of a smooth, convex loss by L-BFGS."""
    point = torch.zeros(size, requires_grad=True)
    optimiser = torch.optim.LBFGS([point], max_iter=_LBFGS_STEPS, line_search_fn="strong_wolfe")

    def evaluate_loss() -> Tensor:
        optimiser.zero_grad()
        value = compute_loss(point)
        value.backward()
        return value

    with torch.enable_grad():
        optimiser.step(evaluate_loss)
    return point.detach()


def _sample_rows(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Sample a fixed number of an episode's rows, so that large episodes weigh no more than others."""
    row_count = ROWS_PER_EPISODE if len(probabilities) >= SMALL_EPISODE_SIZE else ROWS_PER_EPISODE // 2
    return torch.multinomial(probabilities.float(), row_count, replacement=True, generator=generator)


def fit_class_weights(episodes: Sequence[MeasuredEpisode], generator: torch.Generator) -> Tensor:
    """Fit the weights [len(TERMS)] by the cross-entropy of each known image's class against the likeliest ones."""
    terms, padding = [], []
    for episode in episodes:
        known = episode.known.nonzero()[:, 0]
        rows = known[torch.randperm(len(known), generator=generator)[:ROWS_PER_EPISODE]]
        all_terms = choice.compute_class_terms(episode.state, episode.anchors)[rows]
        true_first = choice.compute_initial_logits(episode.state, episode.anchors)[rows].scatter(
            1, episode.truth[rows, None], torch.inf
        )
        classes = true_first.topk(min(CANDIDATE_CLASS_COUNT, true_first.shape[1])).indices
        missing_count = CANDIDATE_CLASS_COUNT - classes.shape[1]
        terms.append(F.pad(all_terms.take_along_dim(classes[..., None], dim=1), (0, 0, 0, missing_count)))
        padding.append(F.pad(torch.zeros(classes.shape), (0, missing_count), value=-torch.inf))
    stacked, absent = torch.cat(terms), torch.cat(padding)

    def compute_loss(weights: Tensor) -> Tensor:
        # The penalty is on the terms' own scale, so that it does not favour those with large values.
        penalty = CLASS_PENALTY * (weights * spread).square().sum()
        return penalty - (stacked @ weights + absent).log_softmax(1)[:, 0].mean()

    spread = (stacked[:, 0] - stacked[:, 1]).std(0).clamp_min(_EPSILON)
    return minimise_loss(lambda scaled: compute_loss(scaled / spread), len(spread)) / spread


def train_network(inputs: Tensor, known: Tensor, settings: NetworkSettings, generator: torch.Generator) -> Weights:
    """Train on inputs [N, F] and their labels [N], with noise on the inputs and a penalty on the weights."""
    width, hidden_units = inputs.shape[1], settings.hidden_units
    scaling = {"input_mean": inputs.mean(0), "input_scale": 1 / inputs.std(0).clamp_min(_EPSILON)}
    scaling["max_deviations"] = torch.tensor(MAX_DEVIATIONS)
    standardised = decision.standardise_inputs(scaling, inputs)
    weights = {
        "hidden_weights": torch.randn(width, hidden_units, generator=generator) / (2 * width**0.5),
        "hidden_bias": torch.zeros(hidden_units),
        "output_weights": torch.randn(hidden_units, generator=generator) / 10,
        "linear_weights": torch.zeros(width),
        "output_bias": torch.tensor(0.0),
    }
    optimiser = torch.optim.Adam([tensor.requires_grad_() for tensor in weights.values()], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, settings.steps)
    with torch.enable_grad():
        for _ in range(settings.steps):
            rows = torch.randint(len(inputs), (BATCH_SIZE,), generator=generator)
            noisy = standardised[rows] + settings.input_noise * torch.randn(BATCH_SIZE, width, generator=generator)
            loss = F.binary_cross_entropy_with_logits(decision.apply_network(weights, noisy), known[rows].float())
            penalty = sum(tensor.square().sum() for name, tensor in weights.items() if name.endswith("weights"))
            optimiser.zero_grad()
            (loss + settings.penalty * penalty).backward()
            optimiser.step()
            schedule.step()
    return scaling | {name: tensor.detach() for name, tensor in weights.items()}


def fit_calibration(
    episodes: Sequence[MeasuredEpisode], outputs: Sequence[Tensor], generator: torch.Generator
) -> Tensor:
    """Fit Platt's slope and intercept [2] to a network's `outputs`, on rows sampled evenly from each episode."""
    rows = [_sample_rows(torch.ones_like(output), generator) for output in outputs]
    x = torch.cat([output[sampled] for output, sampled in zip(outputs, rows)])
    y = torch.cat([episode.known[sampled] for episode, sampled in zip(episodes, rows)]).float()
    return minimise_loss(lambda line: F.binary_cross_entropy_with_logits(line[0] * x + line[1], y), 2)


def _compute_sampling_weights(episode: MeasuredEpisode, logits: Tensor, balance: float) -> Tensor:
    """Weight [A] the rarer of an episode's known and unknown images more, so that rare unknown ones are learnt."""
    groups = episode.known.long()
    is_misclassified = episode.known & (logits.argmax(1) != episode.truth)
    return groups.bincount()[groups].float() ** -balance * torch.where(is_misclassified, MISCLASSIFIED_WEIGHT, 1.0)


def fit_network(
    episodes: Sequence[MeasuredEpisode],
    logits: Sequence[Tensor],
    inputs: Sequence[Tensor],
    settings: NetworkSettings,
    generator: torch.Generator,
) -> Weights:
    """Train and calibrate a network, from each episode's class `logits` [A, S] and `inputs` [A, F]."""
    rows = [
        _sample_rows(_compute_sampling_weights(*parts, settings.balance), generator) for parts in zip(episodes, logits)
    ]
    sampled_inputs = torch.cat([part[sampled] for part, sampled in zip(inputs, rows)])
    sampled_known = torch.cat([episode.known[sampled] for episode, sampled in zip(episodes, rows)])
    weights = train_network(sampled_inputs, sampled_known, settings, generator)
    outputs = [decision.apply_network(weights, decision.standardise_inputs(weights, part)) for part in inputs]
    return weights | {"calibration": fit_calibration(episodes, outputs, generator)}


def _score_rules(episode: MeasuredEpisode, closed: Tensor, rejected: Tensor) -> Tensor:
    """Compute the blind score [rules], from 0 to 1, of each row of `rejected` [rules, A]."""
    truth, class_count = episode.truth.numpy(), len(episode.state["source_sizes"])
    return (
        torch.tensor([compute_blind_score(truth, class_count, closed.numpy(), row) for row in rejected.numpy()]) / 100
    )


def fit_threshold_rule(
    episodes: Sequence[MeasuredEpisode], logits: Sequence[Tensor], known: Sequence[Tensor]
) -> Tensor:
    """Select the row of RULES with the best mean blind score. `known` holds each episode's probabilities [A]."""
    scores = []
    for episode, episode_logits, probability in zip(episodes, logits, known):
        thresholds = decision.compute_threshold(1 - probability.mean(), RULES.T)
        scores.append(_score_rules(episode, episode_logits.argmax(1), probability < thresholds[:, None]))
    is_closed = torch.tensor([bool(episode.known.all()) for episode in episodes]).long()
    episode_weights = 1 / is_closed.bincount()[is_closed]  # tasks with and without unknown images count equally
    return RULES[(episode_weights @ torch.stack(scores)).argmax()].clone()


def fit_reliability(
    episodes: Sequence[MeasuredEpisode], logits: Sequence[Tensor], known: Sequence[Tensor], rule: Tensor
) -> Tensor:
    """Fit a logistic regression of each episode's blind score on its reliability features."""
    features, scores = [], []
    for episode, episode_logits, probability in zip(episodes, logits, known):
        threshold = decision.compute_threshold(1 - probability.mean(), rule)
        features.append(
            reliability.compute_reliability_features(
                episode.state | {"threshold": threshold}, episode.anchors, episode_logits, probability
            )
        )
        scores.append(_score_rules(episode, episode_logits.argmax(1), probability[None] < threshold))
    x, y = torch.stack(features), torch.cat(scores)

    def compute_loss(point: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(x @ point, y) + RELIABILITY_PENALTY * point[:-1].square().sum()

    return minimise_loss(compute_loss, x.shape[1])


def _compute_evidence_inputs(episode: MeasuredEpisode, logits: Tensor) -> Tensor:
    state = episode.state | evidence.fit_evidence(episode.state, episode.anchors, logits)
    return evidence.compute_inputs(state, episode.anchors, logits)


def _compute_context_inputs(episode: MeasuredEpisode, logits: Tensor, log_odds: Tensor) -> Tensor:
    state = episode.state | context.fit_context(episode.state, log_odds, logits, episode.anchors.links)
    return context.compute_inputs(state, log_odds, logits, episode.anchors.links)


@torch.no_grad()
def fit_weights(episodes: Sequence[MeasuredEpisode], seed: int = 0) -> Weights:
    """Fit every weight to these episodes."""
    generator = torch.Generator().manual_seed(seed)
    episodes = [episode for episode in episodes if episode.known.any()]
    class_weights = fit_class_weights(episodes, generator)
    logits = [choice.compute_class_terms(episode.state, episode.anchors) @ class_weights for episode in episodes]

    inputs = [_compute_evidence_inputs(episode, episode_logits) for episode, episode_logits in zip(episodes, logits)]
    first = fit_network(episodes, logits, inputs, FIRST_SETTINGS, generator)
    log_odds = [decision.apply_calibrated_network(first, part) for part in inputs]
    inputs = [_compute_context_inputs(*parts) for parts in zip(episodes, logits, log_odds)]
    second = fit_network(episodes, logits, inputs, SECOND_SETTINGS, generator)

    # Episodes with very few unknown images have a noisy H-score and get a notice, so they are excluded here.
    typical_indices = [
        index for index, episode in enumerate(episodes) if not 0 < (~episode.known).float().mean() < RARE_UNKNOWN
    ]
    known = [decision.apply_calibrated_network(second, inputs[index]).sigmoid() for index in typical_indices]
    evaluation_inputs = (
        [episodes[index] for index in typical_indices],
        [logits[index] for index in typical_indices],
        known,
    )
    rule = fit_threshold_rule(*evaluation_inputs)
    other_weights = {
        "class_weights": class_weights,
        "threshold_rule": rule,
        "reliability_weights": fit_reliability(*evaluation_inputs, rule),
    }
    return decision.add_prefix(decision.FIRST, first) | decision.add_prefix(decision.SECOND, second) | other_weights


def score_episode(episode: MeasuredEpisode, weights: Weights) -> float:
    """Compute the blind score of the episode's anchors under these weights, in percent."""
    state = episode.state | weights
    logits = choice.compute_class_logits(state, episode.anchors)
    decision_result = decision.fit_decision(state, episode.anchors, logits)
    rejected = decision_result.known < decision_result.state["threshold"]
    return 100 * float(_score_rules(episode, logits.argmax(1), rejected[None]))


def fit_folds(episodes: Sequence[MeasuredEpisode]) -> dict[str, Weights]:
    """Fit the weights to all episodes, and for each set to the other sets' episodes."""
    names, folds = [ALL_SETS, *dict.fromkeys(episode.image_set for episode in episodes)], {}
    with progress.create_progress_bar("Folds", len(names)) as progress_bar:
        for name in names:
            folds[name] = fit_weights([episode for episode in episodes if episode.image_set != name])
            progress_bar.update()
    return folds
