"""Defaults that depend on the preset, the encoder, the number of classes or a published benchmark."""

from functools import cache
from typing import Any

from tasclib.settings.fields import Parameters, get_defaults
from tasclib.settings.groups import COMMON_GROUPS, Encoder, Search
from tasclib.settings.methods import TascParameters
from tasclib.settings.plus import PLUS_TRAINING_SETS

_LORA = {"optimiser": "nesterov", "decay": "inverse", "weight_decay": 5e-4, "batch_size": 16, "rank": 8}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "short": {**_LORA, "steps": 400, "lr": 3e-3, "warmup_steps": 10},
    "paper": {
        **_LORA,
        "steps": 10_000,
        "lr": 1e-4,
        "warmup_steps": 50,
        "bank": "exact",
        "source_augmentation": "strong",
    },
}

_MAX_CLASSES_FOR_SMALL_SCHEDULE = 100  # above this, `fast` needs the larger schedule to converge
_LARGER_SCHEDULE = {"steps": 2_000, "batch_size": 256}
_SLOTS_PER_CLASS = 2  # in the search, so that nouns have as many slots as the source's names

# DCC publishes no settings for VisDA or DomainNet, which get its Office-Home ones.
_LARGER_DCC = {
    "head_lr_factor": 10.0,
    "source_only_steps": 400,
    "groups": 6,
    "group_size": 6,
    "cluster_stride": 5,
    "clusters_per_class": 5,
}
# Each benchmark's first task, and the settings that each method's authors publish for it.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "office31": {"source": "amazon", "target": "webcam"},
    "officehome": {"source": "art", "target": "clipart", "K0": 100, "global_weight": 1.5}
    | {"target_prototypes": 150, "queue_length": 4_000, "marginal_momentum": 1.0}
    | _LARGER_DCC,
    "visda": {"source": "train", "target": "validation", "target_prototypes": 500, "queue_length": 5_000} | _LARGER_DCC,
    "domainnet": {"source": "painting", "target": "real", "K0": 400, "candidates": 100, "global_weight": 1.5}
    | {"target_prototypes": 1_000, "queue_length": 5_000, "marginal_momentum": 1.0}
    | _LARGER_DCC,
    "pacs": {"source": "photo", "target": "sketch"},
}
_LONG_BENCHMARKS, _LONG_STEPS = ("visda", "domainnet"), 20_000


@cache
def resolve_defaults(
    group: type[Parameters],
    fast_defaults: tuple[tuple[str, Any], ...],
    dataset: str,
    preset: str,
    model: str,
    class_count: int,
    training_set: str | None,
) -> dict[str, Any]:
    """Return the default of every setting. Each layer overrides those above it.

    Parameters
    ----------
    group, fast_defaults : the method's parameters, and the items of its `MethodSpec.fast`.
    dataset, preset, model : the run's settings. `dataset` is empty for a user's own images.
    class_count, training_set : as in `Config`.
    """
    values: dict[str, Any] = {}
    for declaring_group in (*COMMON_GROUPS, TascParameters, group):
        values |= get_defaults(declaring_group)
    values |= PRESETS[preset]
    values |= _get_model_defaults(model)
    values |= _get_class_count_defaults(class_count, preset)
    values |= dict(fast_defaults) if preset == "fast" else {}
    values |= _get_dataset_defaults(dataset, preset)
    if (left_out := dataset if training_set is None else training_set) in PLUS_TRAINING_SETS:
        values["left_out"] = left_out
    if not group.__module__.startswith("tasclib.settings."):  # the defaults in a method file stay as written
        values |= {name: value for name, value in get_defaults(group).items() if name in vars(group)}
    return values


def _get_class_count_defaults(class_count: int, preset: str) -> dict[str, Any]:
    """Scale K0 and the schedule with the number of source classes."""
    layer = {"K0": max(get_defaults(Search)["K0"], _SLOTS_PER_CLASS * class_count)}
    if preset == "fast" and class_count > _MAX_CLASSES_FOR_SMALL_SCHEDULE:
        return layer | _LARGER_SCHEDULE
    return layer


def _get_model_defaults(model: str) -> dict[str, Any]:
    """Give SigLIP one template: it pads every prompt to 64 tokens and can share no work between prompts."""
    layer = {"templates": "single", "pretrained": "webli"} if "siglip" in model.lower() else {}
    return layer | {"pretrained": ""} if Encoder(model=model).brings_weights else layer


def _get_dataset_defaults(dataset: str, preset: str) -> dict[str, Any]:
    """Return the settings that are published for a benchmark."""
    layer = dict(_PUBLISHED.get(dataset, {}))
    if dataset in _LONG_BENCHMARKS and preset == "paper":
        layer["steps"] = _LONG_STEPS
    return layer
