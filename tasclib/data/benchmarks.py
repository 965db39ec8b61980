"""The benchmarks' domains, class orders and splits (Table A1)."""

import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations

from tasclib.errors import InputError, make_unknown_name_error

SCENARIOS = ("OPDA", "ODA", "PDA", "CDA")
Counts = tuple[int, int, int]  # of shared, source-private and target-private classes
MIN_SOURCE_CLASSES = 2
_SHARED_FRACTION, _SOURCE_PRIVATE_DIVISOR = 0.4, 5  # in OPDA, 40% of the classes are shared and 1/5 source-private


def normalize_name(name: str) -> str:
    """Return the key of a directory or column name: `Real World`, `Real_World` and `realworld` are equal."""
    return re.sub(r"[\W_]", "", name).lower()


@dataclass(frozen=True)
class Split:
    """The labels of the shared, source-private and target-private classes."""

    shared: tuple[int, ...]
    source_private: tuple[int, ...]
    target_private: tuple[int, ...]

    @property
    def source(self) -> tuple[int, ...]:
        """The labels of the source's classes."""
        return self.shared + self.source_private

    @property
    def target(self) -> tuple[int, ...]:
        """The labels of the target's classes."""
        return self.shared + self.target_private


@dataclass(frozen=True)
class Benchmark:
    """A data set's domains and tasks, as far as they are known without reading its images."""

    title: str
    class_count: int
    domains: Mapping[str, int | None]  # published image counts, where known
    scenarios: Mapping[str, Counts | Split]
    leading_classes: tuple[str, ...] = ()  # classes that precede the alphabetical rest
    tasks: tuple[tuple[str, str], ...] = ()  # (source, target), where not every pair of domains is one
    has_features: bool = False  # whether its domains are precomputed features, and not images

    def list_pooled_domains(self, source: str) -> list[str]:
        """Return the domains that a source such as "dslr+amazon" pools, in the benchmark's order."""
        names = [source] if source in self.domains else [name.strip() for name in source.split("+")]
        for name in names:
            if name not in self.domains:
                raise make_unknown_name_error(f"source domain of {self.title}", name, self.domains)
        if len(set(names)) < len(names):
            raise InputError(f"source={source!r} names a domain twice")
        return [name for name in self.domains if name in names]

    def resolve_source(self, source: str) -> str:
        """Validate a source, and return its canonical spelling: "amazon+dslr" for "dslr+amazon"."""
        return "+".join(self.list_pooled_domains(source))

    def get_tasks(self) -> list[tuple[str, str]]:
        """Return each task's source and target."""
        return list(self.tasks or permutations(self.domains, 2))

    def sort_class_names(self, names: Iterable[str]) -> list[str]:
        """Sort class names into label order. Sorting by `normalize_name` gives DomainNet's official ids too."""
        rank = {normalize_name(name): index for index, name in enumerate(self.leading_classes)}
        return sorted(names, key=lambda name: (rank.get(normalize_name(name), len(rank)), normalize_name(name)))

    def get_split(self, scenario: str, class_order: int = 0) -> Split:
        """Assign the classes to the source and the target.

        Parameters
        ----------
        scenario
            A key of `scenarios`, or shared/source-private/target-private counts such as "10/5/8".
        class_order
            The seed that shuffles the classes first. 0 keeps the label order.
        """
        counts = self.scenarios.get(scenario) or parse_counts(scenario)
        if counts is None:
            raise InputError(
                f"Unknown scenario {scenario!r} for {self.title}. Choose from {', '.join(self.scenarios)}, "
                "or give shared/source-private/target-private counts, as in 10/5/8."
            )
        if isinstance(counts, Split):
            if class_order:
                raise InputError(f"The split {scenario} names its classes, so class_order can't change it")
            return counts
        shared, source_private, target_private = counts
        if shared < 1 or shared + source_private + target_private > self.class_count:
            raise InputError(f"scenario={scenario} needs a shared class, and at most {self.class_count} classes in all")
        labels = list(range(self.class_count))
        if class_order:
            random.Random(class_order).shuffle(labels)
        # Office's ODA keeps OPDA's unknown classes, the last 11; elsewhere the two rules agree.
        start = self.class_count - target_private if scenario == "ODA" else shared + source_private
        return Split(
            tuple(labels[:shared]),
            tuple(labels[shared : shared + source_private]),
            tuple(labels[start : start + target_private]),
        )


def parse_counts(scenario: str) -> Counts | None:
    """Parse a scenario such as "10/5/8". Return None if it is a name."""
    match = re.fullmatch(r"(\d+)/(\d+)/(\d+)", scenario)
    return (int(match[1]), int(match[2]), int(match[3])) if match else None


def get_default_scenarios(class_count: int) -> dict[str, Counts]:
    """Return the scenarios of a data set with no published splits, except those that need more classes."""
    half = (class_count + 1) // 2
    shared = max(MIN_SOURCE_CLASSES, round(_SHARED_FRACTION * class_count))
    source_private = max(1, class_count // _SOURCE_PRIVATE_DIVISOR)
    scenarios = {}
    if shared + source_private < class_count:
        scenarios["OPDA"] = shared, source_private, class_count - shared - source_private
    if half >= MIN_SOURCE_CLASSES:
        scenarios["ODA"] = half, 0, class_count - half
    return scenarios | {"PDA": (half, class_count - half, 0), "CDA": (class_count, 0, 0)}


BENCHMARKS = {
    "office31": Benchmark(
        "Office-31",
        31,
        {"amazon": 2817, "dslr": 498, "webcam": 795},
        {"OPDA": (10, 10, 11), "ODA": (10, 0, 11), "PDA": (10, 21, 0), "CDA": (31, 0, 0)},
        leading_classes=(
            *("back_pack", "bike", "calculator", "headphones", "keyboard"),
            *("laptop_computer", "monitor", "mouse", "mug", "projector"),
        ),
    ),
    "officehome": Benchmark(
        "Office-Home",
        65,
        {"art": 2427, "clipart": 4365, "product": 4439, "real_world": 4357},
        {"OPDA": (10, 5, 50), "ODA": (25, 0, 40), "PDA": (25, 40, 0), "CDA": (65, 0, 0)},
    ),
    "visda": Benchmark(
        "VisDA", 12, {"train": None, "validation": 55388}, {"OPDA": (6, 3, 3)}, tasks=(("train", "validation"),)
    ),
    "domainnet": Benchmark(
        "DomainNet", 345, {"painting": 50416, "real": 120906, "sketch": 48212}, {"OPDA": (150, 50, 145)}
    ),
    # Not in the paper: two PACS domains, for developing methods away from the reported tasks.
    "pacs": Benchmark(
        "PACS",
        7,
        {"photo": None, "sketch": None},
        {"OPDA": (3, 2, 2), "ODA": (4, 0, 3), "PDA": (4, 3, 0), "CDA": (7, 0, 0)},
    ),
}


def _define_sample(name: str, class_count: int, *tasks: tuple[str, str]) -> tuple[str, Benchmark]:
    domains = dict.fromkeys(domain for task in tasks for domain in task)
    return name, Benchmark(name, class_count, domains, get_default_scenarios(class_count), tasks=tasks)


# Samples of public sets, whose embeddings ship with the package. docs/datasets.md credits them.
SAMPLES = dict(
    [
        _define_sample("photoart50", 50, ("photo", "art"), ("art", "photo")),
        _define_sample("grocery", 81, ("train", "test")),
        _define_sample("cifar100", 100, ("a", "b")),
        _define_sample("gtsrb", 43, ("a", "b")),
        _define_sample("neu_defects", 6, ("a", "b")),
        _define_sample("trashnet", 6, ("a", "b")),
        _define_sample("seedlings", 12, ("a", "b")),
        _define_sample("mnist", 10, ("a", "b")),
        _define_sample("blood_cells", 4, ("tecom", "cellavision")),
    ]
)
SUITE = tuple(name for name in SAMPLES if name != "blood_cells")
SUITE_CLASS_ORDERS = (1, 2, 3)
