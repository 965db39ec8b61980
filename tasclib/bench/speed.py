"""`tasc bench`: each stage against its plain baseline, on the same threads and at the same floating-point precision."""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from tasclib.bench import encoding, search, training
from tasclib.bench.timing import Row
from tasclib.config import Config
from tasclib.errors import MissingDataError, make_unknown_name_error
from tasclib.experiments.task import Task, load_task
from tasclib.reports.formats import format_csv
from tasclib.settings.plus import PLUS_MODEL
from tasclib.utils import runtime
from tasclib.utils.storage import write_text

BENCHMARKS: dict[str, Callable[[Task], Row]] = {
    "lora_step": training.benchmark_lora_step,  # first, since it reports the process's peak memory
    "lora_step_loading": training.benchmark_lora_step_with_loading,
    "augmentation": partial(training.benchmark_augmentation, strength="mild"),
    "augmentation_strong": partial(training.benchmark_augmentation, strength="strong"),
    "search": search.benchmark_search,
    "search_large": search.benchmark_large_search_step,
    "text": encoding.benchmark_random_prompts,
    "text_in_order": encoding.benchmark_sorted_prompts,
    "bank": encoding.benchmark_quick_bank,
    "bank_exact": encoding.benchmark_exact_bank,
    "images": encoding.benchmark_images,
    "images_int8": partial(encoding.benchmark_images, precision="int8"),
    "images_default": partial(encoding.benchmark_images, model=PLUS_MODEL),
    "images_float32": partial(encoding.benchmark_images, precision="float32"),
    "images_default_float32": partial(encoding.benchmark_images, model=PLUS_MODEL, precision="float32"),
}


def describe_hardware() -> str:
    """Return the device's name, the thread count and the encoders' dtype."""
    device = runtime.get_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    if device.type == "cpu":
        name += f" with {torch.backends.cpu.get_cpu_capability()}"
    return f"{name}, {torch.get_num_threads()} threads, {str(runtime.get_dtype()).removeprefix('torch.')} encoders"


def save_rows(rows: list[Row], path: Path) -> pd.DataFrame:
    """Add `rows` to the CSV file, replacing those with the same name and hardware, and return the whole table."""
    table = pd.DataFrame(rows).assign(hardware=describe_hardware())
    if path.exists():
        table = pd.concat([pd.read_csv(path), table])
        table = table.drop_duplicates(["name", "hardware"], keep="last", ignore_index=True)
    write_text(path, format_csv(table))
    return table


def measure(results_directory: Path, names: Sequence[str]) -> pd.DataFrame:
    """Run the benchmarks `names`, or all if it is empty, and update benchmarks.csv in `results_directory`."""
    if unknown_names := [name for name in names if name not in BENCHMARKS]:
        raise make_unknown_name_error("benchmark", unknown_names[0], BENCHMARKS)
    task, table = load_task(Config()), pd.DataFrame()
    for name in names or BENCHMARKS:
        print(f"Timing {name}", flush=True)
        try:
            table = save_rows([{"name": name} | BENCHMARKS[name](task)], results_directory / "benchmarks.csv")
        except MissingDataError as error:
            print(f"{name}: not run. {error}")
        task.problem.vocabulary.clip.open_clip_model.cpu()
    return table
