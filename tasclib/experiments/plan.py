"""Split a sweep into finished and remaining runs. Nothing here imports torch."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tasclib.data.benchmarks import BENCHMARKS
from tasclib.data.catalogue import Catalogue
from tasclib.data.custom_benchmark import check_images
from tasclib.data.datasets import read_catalogue
from tasclib.errors import InputError, MissingDataError
from tasclib.experiments.grid import expand_sweep, load_named_sweeps
from tasclib.experiments.identity import Run, check_available, identify_run
from tasclib.experiments.records import find_record
from tasclib.experiments.results import Results


@dataclass
class Plan:
    """The runs of a sweep, by whether they have a current record."""

    todo: list[Run] = field(default_factory=list)
    finished: list[Run] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # run counts by reason
    image_counts: dict[tuple[str, str], int] = field(default_factory=dict)  # by (dataset, domain), for `todo`

    def format_skipped(self) -> list[str]:
        """Return one line for each reason to skip runs."""
        return [f"Skipping {count} runs: {reason}" for reason, count in self.skipped.items()]

    def __str__(self) -> str:
        counts = f"{len(self.todo)} runs to do, {len(self.finished)} finished already"
        return "\n".join([counts, *self.format_skipped()])


def plan_sweep(sweep: str, results: Results, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Check the whole grid against the data and the records. Only a named sweep may skip missing data.

    `sweep` and `overrides` are those of `expand_sweep`.
    """
    plan = Plan()

    @cache
    def load_catalogue(dataset: str, domains: frozenset[str]) -> Catalogue | MissingDataError:
        try:
            return read_catalogue(dataset, tuple(sorted(domains)))
        except MissingDataError as error:
            return error

    for config in expand_sweep(sweep, overrides):
        domains = (config.source, config.target)
        catalogue = load_catalogue(config.dataset, frozenset(domains if config.dataset in BENCHMARKS else ()))
        try:
            if isinstance(catalogue, MissingDataError):
                raise catalogue.with_traceback(None)
            run = identify_run(config, results, catalogue)
            if find_record(results, run):
                plan.finished.append(run)
                continue
            check_available(config, catalogue)
            check_images(catalogue, domains)
            plan.todo.append(run)
            plan.image_counts |= {(config.dataset, name): len(catalogue.get_domain(name).labels) for name in domains}
        except MissingDataError as error:
            if sweep not in load_named_sweeps():
                raise
            plan.skipped[str(error)] += 1
    if not (plan.todo or plan.finished):
        raise InputError(" ".join(plan.skipped))
    return plan
