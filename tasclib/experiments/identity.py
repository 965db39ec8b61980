"""A run's identity: its settings resolved against the data, and the key of all that decides its result.

Nothing here imports torch.
"""

import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tasclib.config import Config, format_path_setting, get_file_settings
from tasclib.data import shipped
from tasclib.data.benchmarks import BENCHMARKS, MIN_SOURCE_CLASSES, SAMPLES, Benchmark
from tasclib.data.catalogue import Catalogue
from tasclib.data.datasets import find_benchmark, read_catalogue
from tasclib.data.names import get_class_words
from tasclib.data.training_sets import find_training_sets
from tasclib.embeddings.weights import compute_weights_key
from tasclib.errors import InputError, MissingDataError, make_unknown_name_error
from tasclib.experiments.results import Results
from tasclib.settings.code_version import CodeVersion, check_imported_code, get_accepted_versions
from tasclib.settings.groups import HF_HUB, PRECOMPUTED, TIMM
from tasclib.settings.methods import is_method_file
from tasclib.settings.plus import PLUS_TRAINING_SETS, TascPlusParameters
from tasclib.utils.storage import compute_digest

type SourceName = tuple[Any, ...]  # the settings that determine one of a run's `Sources`


class Sources(NamedTuple):
    """Digests of what a run reads besides its settings."""

    data: Any
    weights: str
    method: CodeVersion


@dataclass(frozen=True)
class Run:
    """One run.

    Attributes
    ----------
    config : the resolved settings, with local paths.
    portable : the same with aliases in place of paths, as in the record.
    sources : the digests of the data, the weights and the code.
    equivalent_versions : other values of `sources.method` that denote the same code.
    """

    config: Config
    portable: Config
    sources: Sources
    equivalent_versions: tuple[CodeVersion, ...] = ()

    @cached_property
    def accepted_keys(self) -> list[str]:
        """The keys that a record of this run may have, starting with `key`."""
        data, weights, version = self.sources
        inputs = (compute_digest(data, weights, accepted) for accepted in (version, *self.equivalent_versions))
        return [compute_run_key(digest, self.portable) for digest in inputs]

    @property
    def key(self) -> str:
        """The digest of the sources and the settings."""
        return self.accepted_keys[0]


def compute_run_key(inputs: str, portable: Config) -> str:
    """Combine `inputs`, the digest of a run's `Sources`, with its settings."""
    return compute_digest(inputs, portable.to_dict())


def resolve_config(config: Config, benchmark: Benchmark | None = None) -> Config:
    """Validate the task, name its domains and scenario, and adapt the defaults to the data.

    Given `benchmark`, no image is read, and `identify_run` sets the one default that depends on the images.
    """
    if benchmark is None:
        config = resolve_config(config, find_benchmark(config.dataset))
        return _set_training_set(config) if config.training_set is None else config
    scenarios = [name for name in benchmark.scenarios if name.casefold() == config.scenario.casefold()]
    if config.scenario not in scenarios and len(scenarios) == 1:
        config = config.replace(scenario=scenarios[0])
    if benchmark.has_features != (config.model == PRECOMPUTED):
        config = _select_precomputed_model(config, benchmark)
    if config.source and config.source not in benchmark.domains:
        config = config.replace(source=benchmark.resolve_source(config.source))
    if config.target and config.target not in benchmark.domains:
        raise make_unknown_name_error(f"target domain of {benchmark.title}", config.target, benchmark.domains)
    if config.source and config.target in benchmark.list_pooled_domains(config.source):
        raise InputError(f"source={config.source!r} and target={config.target!r} both have the domain {config.target}")
    if not (config.source and config.target):
        source, target = _find_first_task(benchmark, config.source, config.target)
        config = config.replace(source=source, target=target)
    class_count = len(benchmark.get_split(config.scenario, config.class_order).source)
    if class_count < MIN_SOURCE_CLASSES and config.dataset not in BENCHMARKS:
        raise InputError(f"scenario={config.scenario} leaves the source fewer than {MIN_SOURCE_CLASSES} classes")
    return config.with_class_count(class_count)


def _select_precomputed_model(config: Config, benchmark: Benchmark) -> Config:
    """Give a benchmark of features its default `model`. Raise `InputError` if an explicit one does not fit the data."""
    if config.is_explicit("model"):
        contents = "precomputed features" if benchmark.has_features else "images"
        raise InputError(f"model={config.model!r} can't take the {contents} of {benchmark.title}. Leave model out.")
    return config.replace(model=PRECOMPUTED)


def _find_first_task(benchmark: Benchmark, source: str, target: str) -> tuple[str, str]:
    """Return the first pair of domains that matches `source` and `target`. An empty name matches any domain."""
    sources = [source] if source else benchmark.domains
    other_pairs = [(first, second) for first in sources for second in benchmark.domains]
    for first, second in [*benchmark.get_tasks(), *other_pairs]:
        first = benchmark.resolve_source(first)
        if source in ("", first) and target in ("", second) and second not in benchmark.list_pooled_domains(first):
            return first, second
    raise InputError(f"source={source!r} leaves no domain of {benchmark.title} for the target")


def _set_training_set(config: Config, catalogue: Catalogue | None = None) -> Config:
    """Make `left_out` default to the training set of TASC+ whose images the data set has."""
    if config.dataset in BENCHMARKS or not isinstance(config.parameters, TascPlusParameters):
        return config
    catalogue = catalogue or read_catalogue(config.dataset, ())
    digests = [digest for domain in catalogue.domains.values() for digest in domain.digests]
    return config.with_class_count(config.class_count, next(iter(find_training_sets(PLUS_TRAINING_SETS, digests)), ""))


def uses_shipped_embeddings(config: Config, catalogue: Catalogue) -> bool:
    """Return whether the package has these images' embeddings by this encoder.

    They are then used even if the images are available, so that every machine starts from the same numbers.
    """
    is_paper_encoder = f"{config.model}/{config.pretrained}" == shipped.WEIGHTS and config.precision == "auto"
    return is_paper_encoder and shipped.covers_catalogue(Path(config.dataset).name, catalogue)


def check_available(config: Config, catalogue: Catalogue) -> None:
    """Raise `InputError` if a run needs images that are absent, or names for classes that are mere numbers."""
    needs_images = config.preset != "fast" or not uses_shipped_embeddings(config, catalogue)
    if needs_images and not (catalogue.has_images or catalogue.benchmark.has_features):
        raise MissingDataError(config.dataset, downloadable=config.dataset == "office31")
    if config.spec.needs_names and catalogue.directory:
        get_class_words(catalogue.classes, catalogue.class_names)


def identify_run(config: Config, results: Results, catalogue: Catalogue | None = None) -> Run:
    """Identify the run of the resolved settings `config`, with the data, weights and code as they are now.

    `InputError` is raised if this process holds outdated code, or if a user's run would enter the published results.
    """
    check_imported_code(config.method, config.preset)
    catalogue = catalogue or read_catalogue(config.dataset, (config.source, config.target))
    config = _set_training_set(config, catalogue)
    version, *equivalent_versions = get_accepted_versions(config.method, config.preset)
    sources = Sources(
        catalogue.get_data_key(config.source, config.target), compute_weights_key(config.encoder), version
    )
    paths = get_file_settings(config.to_dict())
    dataset_name = _get_builtin_name(config.dataset, catalogue)
    if results.is_published and (paths or dataset_name is None or isinstance(version, str)):
        raise InputError(
            f"{results.directory} holds the published results, which take only released code on the built-in data sets "
            f"and encoders. For {config}, leave out results_dir (--results-dir), or name another directory."
        )
    aliases = {"dataset": dataset_name or _register_dataset(catalogue, results)}
    for setting, path in paths.items():
        contents = str(sources.method) if setting == "method" else sources.weights
        aliases[setting] = format_path_setting(setting, results.locations.register_path(setting, path, contents))
    return Run(config, config.replace_unvalidated(**aliases), sources, tuple(equivalent_versions))


def _get_builtin_name(dataset: str, catalogue: Catalogue) -> str | None:
    """Return the name of the benchmark or sample that `dataset` is, or None for a user's data set."""
    if catalogue.directory is None:
        return dataset
    name = dataset if dataset in SAMPLES else catalogue.directory.name
    is_sample = name in SAMPLES and catalogue.contents_key == shipped.load_catalogue(name).contents_key
    return name if is_sample else None


def _register_dataset(catalogue: Catalogue, results: Results) -> str:
    assert catalogue.directory
    name = catalogue.directory.name
    has_records = any((directory / "records" / name).is_dir() for directory in results.directories)
    is_name_reserved = name in BENCHMARKS or (name in SAMPLES and has_records)
    return results.locations.register_path("dataset", catalogue.directory, catalogue.contents_key, is_name_reserved)


def restore_local_paths(portable: Config, results: Results) -> Config:
    """Return a record's settings with local paths in place of their aliases."""
    settings = portable.get_explicit_settings()
    for setting, alias in get_file_settings(settings).items():
        path = results.locations.find_path(setting, str(alias))
        if path is None:
            raise InputError(f"{setting}={str(alias)!r} has no path in locations.json. Name the run by its settings.")
        settings[setting] = format_path_setting(setting, path)
    directory = results.locations.find_path("dataset", portable.dataset)
    return resolve_config(Config(**settings | {"dataset": str(directory or portable.dataset)}))


def get_source_names(portable: Config) -> tuple[SourceName, SourceName, SourceName]:
    """Return the settings that determine the data, the weights and the code of a run."""
    domains = (portable.source, portable.target) if portable.dataset in BENCHMARKS else ()
    return (
        ("data", portable.dataset, *domains),
        ("weights", portable.model, portable.pretrained),
        ("method", portable.method, portable.preset),
    )


class CurrentSources:
    """The present digests of the data, weights and code that records name. Each is computed once."""

    def __init__(self, results: Results) -> None:
        self._locations = results.locations
        self._digests: dict[SourceName, Any] = {}
        self._get_catalogue = cache(self._read_catalogue)

    def read(self, portable: Config) -> list[Any]:
        """Return the data's digest, the weights' digest and the accepted code versions, each None if unavailable."""
        names = get_source_names(portable)
        for name, read_digest in zip(names, (self._read_data, self._read_weights, self._read_versions)):
            if name not in self._digests:
                self._digests[name] = read_digest(portable)
        return [self._digests[name] for name in names]

    def _read_catalogue(self, dataset: str, domains: frozenset[str]) -> Catalogue | None:
        directory = self._locations.find_path("dataset", dataset)
        try:
            with warnings.catch_warnings(action="ignore"):  # the runs have reported on the data already
                return read_catalogue(str(directory or dataset), tuple(domains))
        except InputError:
            return None

    def _read_data(self, portable: Config) -> Any:
        domains = (portable.source, portable.target) if portable.dataset in BENCHMARKS else ()
        catalogue = self._get_catalogue(portable.dataset, frozenset(domains))
        return catalogue and catalogue.get_data_key(portable.source, portable.target)

    def _read_weights(self, portable: Config) -> str | None:
        if portable.model.startswith((HF_HUB, PRECOMPUTED, TIMM)):
            return None  # tables download nothing
        aliases = get_file_settings(vars(portable.encoder))
        paths = {setting: self._locations.find_path(setting, str(alias)) for setting, alias in aliases.items()}
        if None in paths.values():
            return None
        values = {setting: format_path_setting(setting, str(path)) for setting, path in paths.items()}
        try:
            return compute_weights_key(portable.replace_unvalidated(**values).encoder)
        except InputError:
            return None

    def _read_versions(self, portable: Config) -> list[CodeVersion] | None:
        method = portable.method
        path = self._locations.find_path("method", method) if is_method_file(method) else method
        return get_accepted_versions(str(path), portable.preset) if path else None
