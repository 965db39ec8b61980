"""Expand a sweep's YAML into a validated list of settings. Nothing here imports torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from tasclib.config import Config, method_accepts_parameter, resolve_file_settings
from tasclib.data.benchmarks import Benchmark
from tasclib.data.datasets import find_benchmark, resolve_dataset_path
from tasclib.data.yaml_files import parse_pair, read_yaml
from tasclib.errors import InputError, make_unknown_name_error
from tasclib.experiments.identity import resolve_config
from tasclib.settings.groups import RunOptions, TaskSettings
from tasclib.utils.storage import ASSETS

MAX_RUNS = 50_000
Block = dict[str, list[Any]]  # the values of each setting


@cache
def load_named_sweeps() -> dict[str, Any]:
    """Load the sweeps that come with the package, by name."""
    return yaml.safe_load((ASSETS / "sweeps.yaml").read_bytes())


def expand_sweep(sweep: str, overrides: Mapping[str, Any] | None = None) -> list[Config]:
    """Return the distinct runs of a sweep.

    A setting applies to the methods that accept it. One that no method of the sweep accepts is an error.

    Parameters
    ----------
    sweep : the name of a packaged sweep, or the path of a YAML file.
    overrides : values, or lists of values, that replace those of every block.
    """
    content, base_directory = _read_sweep(sweep)
    override_block = _resolve_paths(_make_block(overrides or {}), Path.cwd())
    blocks = [_resolve_paths(_make_block(mapping), base_directory) for mapping in _iterate_mappings(content)]
    blocks = _select_dataset_blocks(blocks, override_block.get("dataset", []))
    blocks = [_apply_overrides(block, override_block) for block in blocks]
    _check_settings_accepted(blocks, set(override_block) if sweep in load_named_sweeps() else None)
    configs: dict[Config, None] = {}
    get_benchmark = cache(find_benchmark)
    for block in blocks:
        configs |= dict.fromkeys(_expand_block(block, get_benchmark))
        if len(configs) > MAX_RUNS:
            raise InputError(f"{sweep} has over {MAX_RUNS:,} runs, the limit for one sweep")
    if not configs:
        raise InputError(f"{sweep} contains no runs")
    return list(configs)


def _read_sweep(sweep: str) -> tuple[Any, Path]:
    """Return the sweep's content, and the base directory of its relative paths."""
    if sweep in load_named_sweeps():
        return load_named_sweeps()[sweep], Path.cwd()
    path = Path(sweep).expanduser()
    if path.is_file():
        return read_yaml(path), path.resolve().parent
    if sweep.endswith((".yaml", ".yml")):
        raise InputError(f"There is no file {sweep}")
    raise make_unknown_name_error("sweep", sweep, load_named_sweeps())


def _iterate_mappings(content: Any) -> Iterator[dict[str, Any]]:
    """Flatten nested lists, `grid` keys and references to named sweeps."""
    if isinstance(content, list):
        for item in content:
            yield from _iterate_mappings(item)
    elif isinstance(content, str):
        if content not in load_named_sweeps():
            raise make_unknown_name_error("sweep", content, load_named_sweeps())
        yield from _iterate_mappings(load_named_sweeps()[content])
    elif isinstance(content, dict):
        shared = {name: value for name, value in content.items() if name != "grid"}
        for mapping in _iterate_mappings(content["grid"]) if "grid" in content else [{}]:
            yield shared | mapping
    else:
        raise InputError(f"A sweep is a mapping of parameters to values, or a list of those, not {content!r}")


def _flatten_values(value: Any) -> list[Any]:
    return [item for inner in value for item in _flatten_values(inner)] if isinstance(value, list | tuple) else [value]


def _make_block(mapping: Mapping[str, Any]) -> Block:
    block = {str(name): _flatten_values(value) for name, value in mapping.items()}
    if empty_names := [name for name, values in block.items() if values in ([], [None])]:
        raise InputError(f"{empty_names[0]} has no values")
    return block


def _resolve_paths(block: Block, base_directory: Path) -> Block:
    def resolve_value(name: str, value: Any) -> Any:
        if name == "dataset":
            return resolve_dataset_path(str(value), base_directory)
        return resolve_file_settings({name: value}, base_directory)[name]

    return {name: [resolve_value(name, value) for value in values] for name, values in block.items()}


def _select_dataset_blocks(blocks: list[Block], datasets: list[Any]) -> list[Block]:
    """Return the blocks for `datasets` if there are any, since a block's domains are valid for its data set only."""
    return [block for block in blocks if set(block.get("dataset", [TaskSettings.dataset])) & set(datasets)] or blocks


def _apply_overrides(block: Block, overrides: Block) -> Block:
    """Override the block's values. `pair` replaces `source` and `target`, and the reverse."""
    replaced_names = set()
    if {"source", "target"} & overrides.keys():
        replaced_names = {"pair"}
    elif "pair" in overrides:
        replaced_names = {"source", "target"}
    return {name: values for name, values in block.items() if name not in replaced_names} | overrides


def _get_methods(block: Block) -> list[str]:
    return [str(method) for method in block.get("method", [RunOptions.method])]


def _check_settings_accepted(blocks: list[Block], checked_names: set[str] | None) -> None:
    """Refuse a setting that no method in its blocks accepts. With `checked_names=None`, check every setting."""
    methods_by_name: dict[str, list[str]] = {}
    for block in blocks:
        for name in block.keys() - {"pair"}:
            methods_by_name.setdefault(name, []).extend(_get_methods(block))
    for name, methods in methods_by_name.items():
        is_checked = checked_names is None or name in checked_names
        if is_checked and not any(method_accepts_parameter(method, name) for method in methods):
            Config(method=methods[0], **{name: ""})  # raises the error that lists the valid parameters


def _expand_block(block: Block, get_benchmark: Callable[[str], Benchmark]) -> Iterator[Config]:
    if math.prod(map(len, block.values())) > MAX_RUNS:
        raise InputError(f"The grid has over {MAX_RUNS:,} runs, the limit for one sweep")
    if "pair" in block and {"source", "target"} & block.keys():
        raise InputError("Give pair, or source and target, but not both")
    for dataset, method in product(block.get("dataset", [TaskSettings.dataset]), _get_methods(block)):
        benchmark = get_benchmark(dataset)
        axes = {name: values for name, values in block.items() if method_accepts_parameter(method, name)}
        axes |= {"dataset": [dataset], "method": [method], "source": [None], "target": [None]}
        if axes.get("scenario") == ["all"]:
            axes["scenario"] = list(benchmark.scenarios)
        for (source, target), values in product(_list_pairs(dataset, benchmark, block), product(*axes.values())):
            settings = dict(zip(axes, values)) | {"source": source, "target": target}
            yield resolve_config(Config(**settings), benchmark)


def _list_pairs(dataset: str, benchmark: Benchmark, block: Block) -> list[tuple[str, str]]:
    """Return the (source, target) pairs. `resolve_config` fills in an empty name."""
    if "pair" in block:
        return [parse_pair(pair) for pair in block["pair"]]
    sources, targets = ([str(name) for name in block.get(role, [])] for role in ("source", "target"))
    if sources == targets == ["all"]:
        return benchmark.get_tasks()
    if sources == ["all"]:
        sources = list(dict.fromkeys(source for source, _ in benchmark.get_tasks()))
    if targets == ["all"]:
        targets = list(dict.fromkeys(target for _, target in benchmark.get_tasks()))
    default = Config(dataset=dataset)  # its domains are empty unless it is a published benchmark
    pairs = list(product(sources or [default.source], targets or [default.target]))
    return [pair for pair in pairs if not pair[0] or pair[1] not in benchmark.list_pooled_domains(pair[0])] or pairs
