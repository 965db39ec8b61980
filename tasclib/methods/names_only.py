"""Our method for class names alone: it reads no source image. docs/correcting.md describes it.

An image is known if a class's name fits it nearly as well as the best of WordNet's nouns, and if the nouns that fit
it best mean what that name means. Both measures are smoothed over the target's neighbours, as in TASC+.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.config import Config
from tasclib.embeddings import relations
from tasclib.methods.model import Model, Prediction, State
from tasclib.methods.tasc_plus import anchors, constants, decision, graph, naming, prototypes, words
from tasclib.problem import Problem

# Cosines are measured in their standard deviation over all nouns, which makes encoders comparable.
_CONSTANTS = {
    "temperature": 1 / 3,
    "evidence_weights": (1.1, 5.9),  # of the margin and of the agreement, from a logistic fit on PACS and cifar100
    "evidence_bias": -0.8,
}
_THRESHOLD_RULE = (0.05, 0.5, 0.3)  # see `decision.compute_threshold`
_NOUNS_PER_IMAGE, _NOUN_SAMPLE_STRIDE, _EXAMPLES_PER_CLASS = 3, 40, 3
_SHRINKAGE, _EM_STEPS, _MIN_SHARE = 1.0, 30, 1e-3
MIN_ACCEPTED_SHARE, MIN_CLASS_PROBABILITY = 0.25, 0.8  # below any of these three, the model has a notice
MIN_MEDIAN_SCORE = 0.9  # of the accepted images


def _compute_measures(state: State, images: Tensor) -> Tensor:
    """Compute [N, D + 3 S]: the embedding, and for each class the cosine to its name, the margin and the agreement."""
    name_cosines = images @ state["names"].T / state["spread"]
    margins = words.compute_text_margins(state, images) / state["spread"]
    noun_weights = (images @ state["nouns"].T / state["spread"] / state["temperature"]).softmax(1)
    description = F.normalize(noun_weights @ F.normalize(state["nouns"] - state["noun_mean"]))
    agreement = description @ F.normalize(state["names"] - state["noun_mean"]).T
    return torch.cat([images, name_cosines, margins, agreement], dim=1)


def _compute_evidence(state: State, smoothed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split smoothed measures into the embeddings [N, D], the class logits [N, S] and the log-odds of "known" [N]."""
    class_count, width = state["names"].shape
    images, name_cosines, margins, agreement = smoothed.split([width, class_count, class_count, class_count], dim=1)
    likeliest = name_cosines.argmax(1, keepdim=True)
    evidence = torch.cat([margins.gather(1, likeliest), agreement.gather(1, likeliest)], dim=1)
    return images, name_cosines / state["temperature"], evidence @ state["evidence_weights"] + state["evidence_bias"]


def estimate_unknown_share(log_odds: Tensor) -> Tensor:
    """Estimate by EM the share of unknown images that best explains `log_odds` [N], which assume equal priors."""
    share = torch.tensor(0.5)
    for _ in range(_EM_STEPS):
        share = (share.logit() - log_odds).sigmoid().mean().clamp(_MIN_SHARE, 1 - _MIN_SHARE)
    return share


def _fit_words(problem: Problem, images: Tensor) -> dict[str, Tensor]:
    wordnet = problem.vocabulary.with_wordnet()
    rows = words.propose_nouns(images, wordnet.bank, _NOUNS_PER_IMAGE)
    hyponym_pairs = relations.find_hyponym_pairs(problem.classes, [wordnet.nouns[row] for row in rows.tolist()])
    return {
        "names": problem.vocabulary.embed(problem.classes),
        "nouns": wordnet.bank[rows],
        "kinds": torch.tensor(hyponym_pairs, dtype=torch.long).view(-1, 2),
        "noun_mean": wordnet.bank.mean(0),
        "spread": (images @ wordnet.bank[::_NOUN_SAMPLE_STRIDE].T).std(1).mean(),
    }


def fit(problem: Problem, config: Config) -> Model:
    """Build the target's graph, set the threshold by the share of unknown images, and name those."""
    order = torch.randperm(len(problem.target), generator=torch.Generator().manual_seed(config.seed))
    images = problem.target[order[: anchors.MAX_ANCHORS].sort().values]
    state = constants.get_initial_state() | {name: torch.tensor(value) for name, value in _CONSTANTS.items()}
    state |= _fit_words(problem, images)
    state |= graph.fit_graph(images, graph.compute_whitening(graph.compute_neighbour_scatter(images), _SHRINKAGE))
    state["centre"] = state["target_mean"]
    state["smoothed"] = graph.smooth_values(_compute_measures(state, images), graph.find_neighbours(state, images))

    smoothed, logits, log_odds = _compute_evidence(state, state["smoothed"])
    state["threshold"] = decision.compute_threshold(estimate_unknown_share(log_odds), torch.tensor(_THRESHOLD_RULE))
    rejected, closed = log_odds.sigmoid() < state["threshold"], logits.argmax(1)

    # A concept's noun must separate it from the known classes, which each name's best matches represent.
    examples = logits.topk(min(_EXAMPLES_PER_CLASS, len(images)), dim=0).indices
    labels = torch.arange(len(problem.classes)).expand_as(examples)
    pseudo_labelled = replace(problem, source=images[examples.flatten()], labels=labels.flatten())
    concepts = naming.fit_concepts(
        state | {"images": images, "anchor_classes": closed}, pseudo_labelled, smoothed, rejected
    )
    info = {
        "kept": [problem.classes[label] for label in closed[~rejected].unique().tolist()],
        "nouns": concepts.discovered,
        "notices": _collect_notices(logits.softmax(1).amax(1), log_odds.sigmoid(), rejected),
    }
    return Model(state | concepts.state, None, problem.classes + concepts.names, info)


def _collect_notices(confidence: Tensor, known: Tensor, rejected: Tensor) -> list[str]:
    """Return the notices, from each anchor's class probability [A], score [A] and rejection mask [A]."""
    advice = "Give a few labelled images of each class, as a source or as corrections."
    accepted_share = float((~rejected).float().mean())
    if accepted_share < MIN_ACCEPTED_SHARE:
        cause = "Unless the others really are of other classes, the encoder does not know these names."
        return [f"The names fit only {accepted_share:.0%} of the images. {cause} {advice}"]
    if confidence[~rejected].mean() < MIN_CLASS_PROBABILITY:
        return [f"The names don't tell these images apart: most fit several names about equally. {advice}"]
    if known[~rejected].median() < MIN_MEDIAN_SCORE:
        return [f"The names fit these images only loosely: other words describe them about as well. {advice}"]
    return []


def predict(state: State, features: Tensor) -> Prediction:
    """Predict for unit features [N, D]. The score is the probability of "known" under equal priors."""
    links = graph.find_neighbours(state, features)
    smoothed, logits, log_odds = _compute_evidence(
        state, graph.blend_with_neighbours(_compute_measures(state, features), links, state["smoothed"])
    )
    score, closed = log_odds.sigmoid(), logits.argmax(1)
    rejected = score < state["threshold"]
    concept = torch.where(rejected, naming.assign_concepts(state, smoothed), closed)
    return Prediction(
        closed, score, rejected, concept, logits=logits, embedding=prototypes.project_images(state, smoothed)
    )
