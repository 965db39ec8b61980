"""Summarise a plan for a dry run, with estimates of its time and disk space. Nothing here imports torch."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import mean, mode
from typing import NamedTuple

from tabulate import tabulate

from tasclib.config import Config
from tasclib.experiments.plan import Plan
from tasclib.experiments.records import Record, read_records
from tasclib.experiments.results import Results
from tasclib.utils.storage import CHECKOUT

# docs/sweeps.md gives the origin of these sizes.
_RECORD_BYTES = 2_500
_SCORE_BYTES_PER_IMAGE = 25
_LOSS_BYTES_PER_STEP = 3 * 4
_LORA_BYTES_PER_RANK = 61_440 * 4  # ViT-B/16: 12 blocks x 4 matrices x (768 + 512) float32 values
_LORA_COPY_COUNT = 4  # the model in two formats, and the checkpoint's weights and momentum
_EMBEDDING_BYTES = 512 * 2


class Rate(NamedTuple):
    """The mean seconds per unit of `_count_units`, and a description of the records that it is the mean of."""

    seconds: float
    basis: str


def _uses_lora(config: Config) -> bool:
    return config.preset != "fast"


def _count_units(config: Config) -> int:
    """Return the steps of a LoRA run, whose time is proportional to them, or 1 for any other run."""
    return max(1, config.steps) if _uses_lora(config) else 1


def estimate_rate(config: Config, records: Sequence[Record]) -> Rate | None:
    """Return the rate of the timed records that are most similar to `config`, or None if there are none.

    Similar records have the same method, unless both train LoRA, where the encoder dominates the time. The same data
    set is preferred. Devices are never mixed: the most frequent one is used.
    """
    uses_lora = _uses_lora(config)
    timed = [record for record in records if "seconds" in record.content and _uses_lora(record.config) == uses_lora]
    similar = [record for record in timed if record.config.method == config.method] or (timed if uses_lora else [])
    same_dataset = [record for record in similar if record.config.dataset == config.dataset]
    if not (similar := same_dataset or similar):
        return None
    device = mode(record.content["device"] for record in similar)
    similar = [record for record in similar if record.content["device"] == device]
    basis = f"{len(similar)} {'LoRA ' * uses_lora}records{'' if same_dataset else ' of other data sets'} on {device}"
    return Rate(mean(record.content["seconds"] / _count_units(record.config) for record in similar), basis)


def estimate_run_bytes(config: Config, target_image_count: int) -> int:
    """Return the size of a run's record, per-image scores, loss history, model and checkpoint."""
    lora_bytes = _LORA_COPY_COUNT * _LORA_BYTES_PER_RANK * config.rank if _uses_lora(config) else 0
    loss_bytes = _LOSS_BYTES_PER_STEP * config.to_dict().get("steps", 0)
    return _RECORD_BYTES + _SCORE_BYTES_PER_IMAGE * target_image_count + loss_bytes + lora_bytes


def summarise_plan(plan: Plan, results: Results) -> str:
    """Format the remaining runs by data set, method and preset.

    Hours are estimated from the records in `results` if it has similar ones, and otherwise from the published ones.
    """
    load_records = cache(read_records)
    directories = [results.directory, results.published, CHECKOUT and CHECKOUT / "results"]
    groups = defaultdict(list)
    for run in plan.todo:
        groups[run.portable.dataset, run.portable.method, run.portable.preset].append(run)
    rows, total_hours, total_bytes, untimed_count = [], 0.0, 0, 0
    for group, runs in groups.items():
        configs = [run.config for run in runs]
        size = sum(estimate_run_bytes(config, plan.image_counts[config.dataset, config.target]) for config in configs)
        total_bytes += size
        rates = (estimate_rate(runs[0].portable, load_records(directory)) for directory in directories if directory)
        if rate := next(filter(None, rates), None):
            hours = rate.seconds * sum(map(_count_units, configs)) / 3600
            total_hours += hours
            rows.append([*group, len(runs), _format_number(hours), _format_number(size / 1e6), rate.basis])
        else:
            untimed_count += len(runs)
            rows.append([*group, len(runs), "unknown", _format_number(size / 1e6), "no timed record"])
    headers = ["dataset", "method", "preset", "runs", "hours", "MB", "hours estimated from"]
    lines = [tabulate(rows, headers, disable_numparse=True, colalign=("left",) * 3 + ("right",) * 3)]
    if untimed_count < len(plan.todo):
        untimed = f", and {untimed_count} runs of unknown duration" if untimed_count else ""
        lines.append(f"Hours for one worker, without encoding images: about {_format_number(total_hours)}{untimed}.")
    if step_count := sum(run.config.steps for run in plan.todo if _uses_lora(run.config)):
        lines.append(
            f"LoRA: {step_count:,} steps, or {_format_number(step_count / 36_000)} hours for each 100 ms that a step "
            "takes on your device. `tasc bench lora_step` measures it."
        )
    embedding_bytes = _EMBEDDING_BYTES * sum(plan.image_counts.values())
    lines.append(
        f"Disk: about {_format_number(total_bytes / 1e6)} MB, and {_format_number(embedding_bytes / 1e6)} MB of image "
        "embeddings for each encoder unless they are shipped or cached."
    )
    return "\n".join(lines)


def _format_number(value: float) -> str:
    """Round to two significant digits, without an exponent."""
    return f"{float(f'{value:.2g}'):,f}".rstrip("0").rstrip(".")
