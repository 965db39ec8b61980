"""TASC (He, Wang and Zhang, AAAI 2025), in the paper's order. `fit` chains the stages, and each can be called alone.

1. `find_centres` searches for the words that cluster the target (Algorithm 1, in `search.py`).
2. `refine_encoders` trains both encoders on the source's labels and those centres (Eq. 11, in `loss.py`).
3. `embed_words` and `unims_score` score each image (Eq. 12-14, in `unims.py`).
4. `fit_mixture` sets the threshold (Eq. 20-24, in `scores/mixture.py`), and `predict` applies it.

Shapes are written with N images, S source classes, K centres and D dimensions.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from tasclib.config import Config
from tasclib.methods.model import Model, Prediction
from tasclib.methods.tasc import search, unims
from tasclib.methods.tasc.loss import TascLoss
from tasclib.problem import Problem
from tasclib.refinement.backbone import Refined
from tasclib.refinement.loop import refine
from tasclib.scores.mixture import Mixture, fit_mixture
from tasclib.settings.groups import Search
from tasclib.settings.methods import TascLossParameters
from tasclib.utils.storage import compute_digest, compute_source_digest, get_cache_directory, load_or_compute_json

_SEARCH_CODE_DIGEST = compute_source_digest(__file__, search.__file__)
_SCORE_BATCH_SIZE = 8_192
MIN_KEPT_FRACTION = 0.2  # of the source classes; at or below it, the model has a notice


@dataclass(frozen=True)
class Centres:
    """The result of the search, T* and r*, as words."""

    kept: list[str]  # the retained source classes
    nouns: list[str]  # the retained nouns
    history: list[dict[str, float]]  # the loss and the counts of centres after each round

    @property
    def known_weight(self) -> float:
        """The fraction of the centres that are source classes (Eq. 20)."""
        return len(self.kept) / (len(self.kept) + len(self.nouns))


class TascState(TypedDict):
    """The tensors that `predict` needs."""

    classes: Tensor  # W^s: the refined class names [S, D]
    centres: Tensor  # S^t: the refined centres [K, D]
    ent_s: Tensor  # [S], Eq. 12
    ent_t: Tensor  # [K], Eq. 13
    threshold: NotRequired[Tensor]  # a scalar


Score = Callable[[TascState, Tensor], Tensor]  # unit features [N, D] -> scores [N]
Threshold = Callable[[np.ndarray, float], Mixture | float]  # the target's scores [N], and `Centres.known_weight`


def find_centres(problem: Problem, config: Config) -> Centres:
    """Run Algorithm 1 on the target. It reads no source image, so tasks with the same target share a cached search."""
    vocabulary = problem.vocabulary
    parameters = config.with_class_count(config.class_count or len(problem.classes)).select(Search)
    inputs = problem.target.numpy(), problem.classes, vocabulary.bank_key
    key = compute_digest(*inputs, vars(parameters), config.seed, _SEARCH_CODE_DIGEST)

    def run_search() -> dict[str, object]:
        embeddings = problem.target, vocabulary.embed(problem.classes), vocabulary.bank
        images, class_embeddings, bank = (tensor.to(problem.image_encoder.device) for tensor in embeddings)
        result = search.run_greedy_search(images, class_embeddings, bank, parameters, seed=config.seed)
        retained_classes = [name for name, is_retained in zip(problem.classes, result.kept) if is_retained]
        return asdict(Centres(retained_classes, [vocabulary.nouns[index] for index in result.nouns], result.history))

    return Centres(**load_or_compute_json(get_cache_directory() / "searches" / f"{key}.json", run_search))


def refine_encoders(problem: Problem, config: Config, centres: Centres, loss: type[TascLoss] = TascLoss) -> Refined:
    """Train both encoders on the source's labels and the target's centres, with Eq. 11 or a subclass `loss` of it."""
    objective = loss(len(problem.classes), _get_centre_indices(problem, centres), config.select(TascLossParameters))
    return refine(problem, config, objective, problem.classes + centres.nouns)


def embed_words(problem: Problem, config: Config, centres: Centres, refined: Refined) -> TascState:
    """Return the class names and centres as the refined text encoder embeds them, with their entropies (Eq. 12-13)."""
    assert refined.texts is not None
    class_embeddings = refined.texts[: len(problem.classes)].clone()
    centre_embeddings = refined.texts[_get_centre_indices(problem, centres)]
    ent_s, ent_t = unims.compute_entropy_vectors(class_embeddings, centre_embeddings, config.tau)
    return TascState(classes=class_embeddings, centres=centre_embeddings, ent_s=ent_s, ent_t=ent_t)


def unims_score(state: TascState, features: Tensor) -> Tensor:
    """Compute Eq. 14 [N] for unit features [N, D]. A higher score means that the image is known."""
    return _compute_score_components(state, features)["UniMS"]


def assemble(centres: Centres, refined: Refined, state: TascState, threshold: Mixture | float) -> Model:
    """Combine the stages' results into a model. `threshold` is a fitted mixture or a number."""
    mixture = threshold if isinstance(threshold, Mixture) else None
    value = threshold.threshold if isinstance(threshold, Mixture) else float(threshold)
    tensors = cast(dict[str, Tensor], state) | {"threshold": torch.tensor(value, dtype=torch.float64)}
    info: dict[str, object] = {"kept": centres.kept, "nouns": centres.nouns}
    class_count = len(state["classes"])
    if len(centres.kept) <= MIN_KEPT_FRACTION * class_count:
        info["notices"] = [
            f"The search kept only {len(centres.kept)} of the {class_count} source classes, so most images may be "
            "rejected. Unless the target really lacks the others, their names fit the images worse than common "
            "nouns do. Give plainer class_names, or use method='tasc_plus', which also compares the images."
        ]
    return Model(tensors, refined, centres.kept + centres.nouns, info, mixture)


def fit(
    problem: Problem,
    config: Config,
    score: Score = unims_score,
    threshold: Threshold = fit_mixture,
    loss: type[TascLoss] = TascLoss,
) -> Model:
    """Run all the stages. A method file can replace any of the last three arguments.

    Parameters
    ----------
    problem : the labelled source and the unlabelled target.
    config : the run's settings.
    score : maps the state and unit features [N, D] to scores [N]. Pass the same function to `predict`.
    threshold : maps the target's scores [N] and the expected fraction of known images to a number or a `Mixture`.
    loss : `TascLoss`, or a subclass that overrides `forward`.
    """
    centres = find_centres(problem, config)
    refined = refine_encoders(problem, config, centres, loss)
    state = embed_words(problem, config, centres, refined)
    scores = torch.cat([score(state, batch) for batch in refined.target.split(_SCORE_BATCH_SIZE)])
    return assemble(centres, refined, state, threshold(scores.numpy(), centres.known_weight))


def predict(state: TascState, features: Tensor, score: Score = unims_score) -> Prediction:
    """Assign unit features [N, D] the nearest class name and centre, and reject those below the threshold (Eq. 23)."""
    components = _compute_score_components(state, features)
    del components["UniMS"]
    scores = score(state, features)
    cosines = features @ state["classes"].T
    concept = (features @ state["centres"].T).argmax(1)
    return Prediction(cosines.argmax(1), scores, scores < state["threshold"], concept, components, cosines)


def _get_centre_indices(problem: Problem, centres: Centres) -> list[int]:
    """Return the centres' indices in the list of class names followed by the nouns."""
    class_count = len(problem.classes)
    return [*map(problem.classes.index, centres.kept), *range(class_count, class_count + len(centres.nouns))]


def _compute_score_components(state: TascState, features: Tensor) -> dict[str, Tensor]:
    class_cosines, centre_cosines = features @ state["classes"].T, features @ state["centres"].T
    return unims.compute_components(class_cosines, centre_cosines, state["ent_s"], state["ent_t"])
