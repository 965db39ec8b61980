"""The built-in methods, and their parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tasclib.settings.fields import Parameters, between
from tasclib.settings.groups import NounBank, Prompts, Schedule, Search, TascLossParameters, Training
from tasclib.settings.plus import PLUS_VERSION, TascPlusParameters

ALL_PRESETS = ("fast", "short", "paper")
MAX_CLASS_COUNT = 5_000


class TascParameters(TascLossParameters, Training, Search):
    """The loss, the training loop and the search."""


class ProbeParameters(Parameters):
    """The logistic probe and its rule for rejection."""

    inverse_penalty: float = between(100.0, 1e-6)  # 1 over scikit-learn's alpha
    source_recall: float = between(0.95, 0, 1)  # the share of source images that the threshold would accept


class UniotParameters(Training):
    """The defaults are the authors' for Office-31."""

    target_prototypes: int = between(50, 1)
    queue_length: int = between(2_000, 1)
    marginal_momentum: float = between(0.7, 0, 1)


class DccParameters(Schedule):
    """The defaults are the authors' for Office-31."""

    head_lr_factor: float = between(1.0, 1e-6)
    source_only_steps: int = between(0, 0)
    groups: int = between(10, 1)  # classes in a batch of the discrepancy loss
    group_size: int = between(3, 1)
    cluster_stride: int = between(2, 1)  # between the numbers of clusters that are tried
    clusters_per_class: int = between(3, 1)  # the maximum that is tried


class GlcParameters(Schedule):
    """The default is the authors' for Office-31."""

    global_weight: float = between(0.3, 0)


class DistillationParameters(Schedule, Prompts):
    """The student's training, and the teacher's prompts."""


@dataclass(frozen=True)
class MethodSpec:
    """The description of a method, which is available without importing it."""

    title: str
    parameters: type[Parameters]
    package: str = "baselines"
    presets: tuple[str, ...] = ("fast",)
    fast: Mapping[str, Any] = field(default_factory=dict)  # the method's defaults under preset="fast"
    needs_names: bool = False  # whether it requires a text encoder, and class names that are not mere numbers
    # Whether it learns from corrections. Its score is then a probability, and it returns logits and embeddings.
    supports_feedback: bool = False
    max_class_count: int = MAX_CLASS_COUNT
    version: int = 1  # raise it when a release changes the results: stored runs then count as stale

    @property
    def uses_prompts(self) -> bool:
        """Whether it embeds words."""
        return issubclass(self.parameters, Prompts)

    @property
    def uses_nouns(self) -> bool:
        """Whether it names the concepts that it discovers."""
        return issubclass(self.parameters, NounBank)


# Published optimisers. `lr` is the adapter's where rank > 0, and each method's file sets its heads' rate.
_ORIGINAL = {"optimiser": "nesterov", "decay": "inverse", "weight_decay": 5e-4, "batch_size": 36, "lr": 1e-3}
_UNIOOD = {**_ORIGINAL, "optimiser": "momentum", "decay": "cosine", "warmup_steps": 50, "batch_size": 32}
_FROZEN = {"rank": 0}

METHODS = {
    "tasc": MethodSpec("TASC", TascParameters, "methods", ALL_PRESETS, needs_names=True),
    "tasc_plus": MethodSpec(
        "TASC+", TascPlusParameters, "methods", supports_feedback=True, max_class_count=2_000, version=PLUS_VERSION
    ),
    "names_only": MethodSpec("Names only", NounBank, "methods", needs_names=True, supports_feedback=True),
    "probe": MethodSpec("Linear probe", ProbeParameters),
    "source_only": MethodSpec("Source-Only", Training, presets=ALL_PRESETS, fast=_UNIOOD | {"steps": 5_000}),
    "dance": MethodSpec("DANCE", Training, presets=ALL_PRESETS, fast=_ORIGINAL | {"steps": 5_000}),
    "ovanet": MethodSpec("OVANet", Training, presets=ALL_PRESETS, fast=_ORIGINAL | {"steps": 5_000}),
    "uniot": MethodSpec("UniOT", UniotParameters, presets=ALL_PRESETS, fast=_ORIGINAL | {"steps": 1_000}),
    "dcc": MethodSpec("DCC", DccParameters, fast=_ORIGINAL | _FROZEN | {"steps": 1_500}),
    "glc": MethodSpec(
        "GLC", GlcParameters, fast=_ORIGINAL | _FROZEN | {"steps": 1_500, "batch_size": 64, "weight_decay": 1e-3}
    ),
    "zero_shot": MethodSpec("CLIP zero-shot", Prompts, needs_names=True),
    "mcm": MethodSpec("MCM", Prompts, needs_names=True),
    "neglabel": MethodSpec("NegLabel", NounBank, needs_names=True),
    "tanl": MethodSpec("TANL", NounBank, needs_names=True),
    "clip_distillation": MethodSpec(
        "CLIP distillation",
        DistillationParameters,
        fast=_UNIOOD | _FROZEN | {"steps": 2_000, "lr": 1e-2},
        needs_names=True,
    ),
}


def is_method_file(method: str) -> bool:
    """Return whether `method` is the path of a Python file, and not a built-in method's name."""
    return method.endswith(".py")
