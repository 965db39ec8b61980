"""Benchmarks of the greedy search (Algorithm 1)."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tasclib.bench import synthetic
from tasclib.bench.plain import PlainSlots
from tasclib.bench.timing import Row, get_median_timing, make_row, time_function, time_interleaved
from tasclib.experiments.task import Task
from tasclib.methods.tasc.search import Slots, run_greedy_search
from tasclib.settings.groups import Search
from tasclib.utils import runtime

_BASELINE_STEPS_PER_REPEAT = 400  # between two whole optimised searches


def benchmark_search(task: Task) -> Row:
    """Time a whole search. The baseline takes minutes, so it runs once, with optimised searches between its steps."""
    vocabulary = task.problem.vocabulary
    inputs = task.problem.target, vocabulary.embed(task.problem.classes), vocabulary.bank
    images, classes, bank = (tensor.to(runtime.get_device()) for tensor in inputs)
    steps, timings = itertools.count(), []

    class InterleavedSlots(PlainSlots):
        def compare(self, *arguments: Any) -> tuple[int, float, float]:  # type: ignore[override]
            if next(steps) % _BASELINE_STEPS_PER_REPEAT == 0:
                copy = bank.detach()  # a new object, so that the table of logits is computed anew
                timings.append(time_function(lambda: run_greedy_search(images, classes, copy, Search())))
            return super().compare(*arguments)

    total = time_function(lambda: run_greedy_search(images, classes, bank, Search(), InterleavedSlots))
    optimized = get_median_timing(timings)
    baseline = total._replace(seconds=total.seconds - sum(timing.seconds for timing in timings))
    first, second = ({*side.result.nouns, *(-1 - np.flatnonzero(side.result.kept))} for side in (optimized, baseline))
    overlap = len(first & second) / len(first | second)
    description = "a whole search: Office-31 webcam, OPDA"
    return make_row(description, optimized, baseline, overlap, "share of centres in common")


@torch.inference_mode()
def benchmark_large_search_step(task: Task) -> Row:
    """Time one step of the search at DomainNet's size, on synthetic images."""
    bank, config, rng = task.problem.vocabulary.bank, Search(K0=400), torch.Generator().manual_seed(0)
    centres = bank[list(synthetic.select_class_rows(bank, 400))]
    images = synthetic.generate_image_embeddings(centres, torch.randint(295, (5000,), generator=rng), 1)
    centres[200:] = bank[1::300][:200]  # as in the middle of a search, some classes have no centre yet
    images, centres, bank = (tensor.to(runtime.get_device()) for tensor in (images, centres, bank))
    candidates = torch.randint(len(bank), (3, 301), generator=rng).to(bank.device)

    def make_step(slots_class: type[Slots]) -> Callable[[], list[int]]:
        slots = slots_class(images, centres.clone(), bank, config)
        choices: list[int] = []

        def run_step() -> list[int]:
            slot = config.K0 - 1 - len(choices)
            choices.append(slots.compare(np.arange(config.K0) != slot, slot, candidates[len(choices)])[0])
            return choices

        return run_step

    optimized, baseline = time_interleaved(make_step(Slots), make_step(PlainSlots), len(candidates))
    agreement = float(np.mean(np.equal(optimized.result, baseline.result)))
    description = "one step: 5,000 synthetic images, 400 centres"
    return make_row(description, optimized, baseline, agreement, "share of choices in common")
