"""The interface of a method: `fit(problem, config) -> Model` and `predict(state, features) -> Prediction`."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tasclib.config import Config
from tasclib.problem import Problem
from tasclib.settings.code_version import get_module_name
from tasclib.settings.method_loader import load_method_file
from tasclib.settings.methods import is_method_file
from tasclib.utils import runtime

if TYPE_CHECKING:  # at run time, these imports would make the two stages part of every method's code
    from tasclib.refinement.backbone import Refined
    from tasclib.scores.mixture import Mixture

State = Mapping[str, Tensor]
_PREDICTION_BATCH_SIZE = 2_048


@dataclass(repr=False)
class Model:
    """The result of `fit`. A method that rejects below a fixed score stores it in `state["threshold"]`."""

    state: dict[str, Tensor]  # all that `predict` needs
    refined: Refined | None = None  # None if the encoders were not trained
    concepts: list[str] = field(default_factory=list)  # the names of the target's clusters
    info: dict[str, Any] = field(default_factory=dict)  # JSON values for the record; "notices" reach the user
    mixture: Mixture | None = None  # the one that gave the threshold, if any


@dataclass(repr=False)
class Prediction:
    """One row per image."""

    closed: Tensor  # the likeliest source class
    score: Tensor  # higher means known
    rejected: Tensor  # bool
    concept: Tensor | None = None  # index into the model's concepts, or -1 for none
    parts: dict[str, Tensor] = field(default_factory=dict)  # further scores [N] to store with the record
    logits: Tensor | None = None  # [N, S], for each source class; they give the runner-up
    embedding: Tensor | None = None  # unit vectors [N, D'] in the method's feature space, if it learns from corrections


def load_method(method: str) -> ModuleType:
    """Import the module that defines a method's `fit` and `predict`."""
    if is_method_file(method):
        return load_method_file(method)
    return importlib.import_module(get_module_name(method))


def print_estimated_duration(problem: Problem, config: Config) -> None:
    """Print the estimated duration of a run that trains from pixels."""
    if config.preset != "fast":
        from tasclib.refinement.lora import estimate_duration  # peft takes seconds to import

        print(estimate_duration(problem, config), flush=True)


def fit(problem: Problem, config: Config) -> Model:
    """Fit `config.method`. It does not get the task, whose directory would reveal the target's labels."""
    config = config.with_class_count(config.class_count or len(problem.classes)).without_task()
    print_estimated_duration(problem, config)
    with runtime.fork_seeded_rng(config.seed):
        return load_method(config.method).fit(problem, config)


def get_target_features(model: Model, problem: Problem) -> Tensor:
    """Return the target's unit features [N, D] from the model's encoder."""
    return model.refined.target if model.refined else problem.target


@torch.no_grad()
def predict_in_batches(method: str, state: State, features: Tensor) -> Iterator[Prediction]:
    """Yield a method's predictions for unit features [N, D], one batch at a time.

    It runs in float64, so that rounding does not make a prediction depend on its batch.
    """
    predict_batch = load_method(method).predict
    float64_state = {name: value.double() if value.is_floating_point() else value for name, value in state.items()}
    for batch in features.split(_PREDICTION_BATCH_SIZE):
        yield predict_batch(float64_state, batch.double())


def predict(method: str, state: State, features: Tensor) -> Prediction:
    """Return a method's predictions for unit features [N, D], without the logits and embeddings."""
    batches = [replace(batch, logits=None, embedding=None) for batch in predict_in_batches(method, state, features)]
    concepts = [batch.concept for batch in batches if batch.concept is not None]
    return Prediction(
        closed=torch.cat([batch.closed for batch in batches]),
        score=torch.cat([batch.score for batch in batches]).float(),
        rejected=torch.cat([batch.rejected for batch in batches]),
        concept=torch.cat(concepts) if concepts else None,
        parts={name: torch.cat([batch.parts[name] for batch in batches]).float() for name in batches[0].parts},
    )
