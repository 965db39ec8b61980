"""Reading a directory laid out as <domain>/<class>/ as a benchmark. docs/datasets.md describes its YAML file."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import Any

from tasclib.data import shipped
from tasclib.data.benchmarks import (
    MIN_SOURCE_CLASSES,
    SAMPLES,
    Benchmark,
    Counts,
    Split,
    get_default_scenarios,
    parse_counts,
)
from tasclib.data.catalogue import Catalogue, Domain
from tasclib.data.directories import (
    check_class_directories,
    detect_split,
    find_class_root,
    find_nested_directories,
    list_loose_images,
    list_subdirectories,
    walk_images,
)
from tasclib.data.image_formats import is_standard_image
from tasclib.data.names import MAX_CLASSES, get_class_words, normalize_label, normalize_text
from tasclib.data.yaml_files import parse_pair, read_yaml
from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error
from tasclib.utils.progress import create_progress_bar
from tasclib.utils.storage import compute_digest, compute_file_digest, get_cache_directory, load_or_compute_json

_OPTION_FILE_NAMES = ("benchmark.yaml", "benchmark.yml")
_OPTION_TYPES = {"splits": dict, "tasks": list, "class_names": dict}
_ROLES = ("shared", "source_private", "target_private")
_LAYOUT_HINT = "A benchmark is laid out as <domain>/<class>/ or <domain>.npz, with two or more domains."


@dataclass(frozen=True)
class Layout:
    """A custom benchmark as its directory names and YAML file define it, before any image is read."""

    directory: Path
    benchmark: Benchmark
    classes: list[str]  # sorted
    class_directories: dict[str, dict[int, Path]]  # by domain and label
    class_names: dict[str, str]


def read_layout(directory: Path) -> Layout:
    """Find the domains and classes in `directory`, and apply its YAML file."""
    by_domain = {domain.name: _list_class_directories(domain) for domain in _list_domain_directories(directory)}
    normalize = _select_normalizer(by_domain.values())
    name_by_key: dict[Any, str] = {}
    for path in chain(*by_domain.values()):
        name_by_key.setdefault(normalize(path.name), path.name)
    classes = sorted(name_by_key.values())
    labels = {normalize(name): label for label, name in enumerate(classes)}
    by_label = {domain: {labels[normalize(path.name)]: path for path in paths} for domain, paths in by_domain.items()}
    benchmark, class_names = define_benchmark(directory, list(by_domain), classes)
    return Layout(directory, benchmark, classes, by_label, class_names)


def define_benchmark(directory: Path, domains: list[str], classes: list[str]) -> tuple[Benchmark, dict[str, str]]:
    """Return the benchmark of these domains and classes, and the `class_names` of the YAML file in `directory`."""
    if not MIN_SOURCE_CLASSES <= len(classes) <= MAX_CLASSES:
        raise InputError(f"{directory} has {len(classes):,} classes. A benchmark has from 2 to {MAX_CLASSES:,}.")
    options = _read_options(directory)
    scenarios: dict[str, Counts | Split] = dict(get_default_scenarios(len(classes)))
    scenarios |= {name: _parse_split(name, value, classes) for name, value in options.get("splits", {}).items()}
    tasks = tuple(_parse_task(text, domains) for text in options.get("tasks", ()))
    sample = SAMPLES.get(directory.name)
    if not tasks and sample and sample.domains.keys() == set(domains):
        tasks = sample.tasks
    benchmark = Benchmark(directory.name, len(classes), dict.fromkeys(domains), scenarios, tasks=tasks)
    for name in options.get("splits", ()):
        benchmark.get_split(name)  # validates the counts
    class_names = options.get("class_names", {})
    get_class_words(classes, class_names, need_names=False)  # validates the names
    return benchmark, class_names


def read_custom_benchmark(layout: Layout) -> Catalogue:
    """Read every domain's images, and warn of whatever could bias a comparison."""
    domains, messages = {}, []
    for name, directories in layout.class_directories.items():
        by_label = {label: list(walk_images(path)) for label, path in directories.items()}
        files = [(path, label) for label, paths in by_label.items() for path in paths if is_standard_image(path)]
        domains[name] = Domain.from_files(files)
        messages += _collect_domain_warnings(layout, name, by_label)
    emit_warnings(layout.directory, messages + collect_duplicate_warnings(domains))
    return Catalogue(layout.benchmark, layout.classes, domains, False, layout.class_names, layout.directory)


def emit_warnings(directory: Path, messages: list[str]) -> None:
    """Warn of each message, prefixed with the benchmark's name."""
    for message in messages:
        warnings.warn(f"{directory.name}: {message}", stacklevel=1)


def collect_duplicate_warnings(domains: Mapping[str, Domain]) -> list[str]:
    """Return a message for each pair of domains that have images in common."""
    messages = []
    for (first_name, first), (second_name, second) in combinations(domains.items(), 2):
        if shared := set(first.digests) & set(second.digests):
            paths = [path for digest, path in zip(second.digests, second.paths or ()) if digest in shared]
            messages.append(
                f"{len(shared)} images are in both {first_name} and {second_name}, which inflates scores. "
                + format_truncated_list(paths)
            )
    return messages


def _collect_domain_warnings(layout: Layout, domain: str, by_label: dict[int, list[str]]) -> list[str]:
    root = find_class_root(layout.directory / domain)
    present = {label for label, paths in by_label.items() if any(map(is_standard_image, paths))}
    missing = [name for label, name in enumerate(layout.classes) if label not in present]
    skipped = [path for path in chain(*by_label.values()) if not is_standard_image(path)]
    nested = find_nested_directories(root, by_label.values())
    items_by_template = {
        "{} has no images of {}. Tasks with it as the source omit those classes.": missing,
        "these images of {} are in no class directory, and are not used: {}": list_loose_images(root),
        "these files of {} are not in a standard image format, and are not used: {}": skipped,
        "the classes of {} are its immediate subdirectories, and not the deeper directories {}": nested,
    }
    return [text.format(domain, format_truncated_list(items)) for text, items in items_by_template.items() if items]


def check_images(catalogue: Catalogue, domains: Iterable[str]) -> None:
    """Raise an InputError that names the undecodable images in `domains` of a custom benchmark.

    A successful check is cached by the images' contents. Published and shipped data sets are not checked.
    """
    if catalogue.directory is None or shipped.covers_catalogue(catalogue.directory.name, catalogue):
        return
    decoder_digest = compute_file_digest(Path(__file__).with_name("pixels.py"))
    for name in chain(*map(catalogue.benchmark.list_pooled_domains, domains)):
        cache_path = get_cache_directory() / "digests" / f"{compute_digest(catalogue.keys[name], decoder_digest)}.json"
        load_or_compute_json(cache_path, partial(_decode_images, catalogue.domains[name].paths or []))


def _decode_images(paths: list[str]) -> int:
    """Decode every image at its smallest size and return the count, or raise InputError."""
    from tasclib.data.pixels import find_decoding_error  # imports Pillow, which listing a catalogue does not need

    errors = []
    with create_progress_bar("Checking images", len(paths)) as progress_bar:
        for path in paths:
            if error := find_decoding_error(path):
                errors.append(f"{path} ({error})")
            progress_bar.update()
    if errors:
        raise InputError(f"Can't read {format_truncated_list(errors)}. Replace or remove these images.")
    return len(paths)


def _select_normalizer(directories_per_domain: Iterable[list[Path]]) -> Callable[[str], Any]:
    """Match classes across domains by `normalize_label`, or as text if a domain has both `1.1` and `1.10`."""
    are_distinct = all(
        len({normalize_label(path.name) for path in paths}) == len(paths) for paths in directories_per_domain
    )
    return normalize_label if are_distinct else normalize_text


def has_images(directory: Path) -> bool:
    """Return whether `directory` can be a domain: it has images, and is not a results directory."""
    return any(map(is_standard_image, walk_images(directory))) and not (directory / "records").is_dir()


def _list_domain_directories(directory: Path) -> list[Path]:
    """List the subdirectories with images, a training split first."""
    domains = list(filter(has_images, list_subdirectories(directory)))
    if flat := [path.name for path in domains if not list_subdirectories(find_class_root(path))]:
        raise InputError(
            f"In {directory}, {format_truncated_list(flat)} holds images and no class directories. {_LAYOUT_HINT}"
        )
    if len(domains) < 2:
        raise InputError(f"{directory} has {'only ' + domains[0].name if domains else 'no images'}. {_LAYOUT_HINT}")
    return sorted(domains, key=lambda path: detect_split(path.name) != "train")


def _list_class_directories(domain_directory: Path) -> list[Path]:
    root = find_class_root(domain_directory)
    paths = list_subdirectories(root)
    names = [path.name for path in paths]
    check_class_directories(root, names)
    get_class_words(names, None, need_names=False)  # refuses two names that normalize to the same text
    return paths


def _read_options(directory: Path) -> dict[str, Any]:
    """Read the benchmark's YAML file. It may have any name if it is the only one with keys of `_OPTION_TYPES`."""
    files = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in (".yaml", ".yml")]
    contents = {path: read_yaml(path, as_text=True) or {} for path in files if not path.name.startswith(".")}
    matches = [
        path
        for path, content in contents.items()
        if path.name.lower() in _OPTION_FILE_NAMES or (isinstance(content, dict) and content.keys() & _OPTION_TYPES)
    ]
    if not matches:
        return {}
    if len(matches) > 1:
        names = format_truncated_list(path.name for path in matches)
        raise InputError(f"{directory} has several files that describe it: {names}. Keep one.")
    file, options = matches[0], contents[matches[0]]
    if not isinstance(options, dict):
        raise InputError(f"{file} must be a mapping with the keys {format_truncated_list(_OPTION_TYPES)}")
    for key, value in options.items():
        if key not in _OPTION_TYPES:
            raise make_unknown_name_error(f"key in {file}", key, _OPTION_TYPES)
        if not isinstance(value, _OPTION_TYPES[key]):
            raise InputError(f"In {file}, {key} must be a {'list' if _OPTION_TYPES[key] is list else 'mapping'}")
    return options


def _parse_task(text: Any, domains: list[str]) -> tuple[str, str]:
    pair = parse_pair(text)
    for domain in (pair[1], *([pair[0]] if pair[0] in domains else map(str.strip, pair[0].split("+")))):
        if domain not in domains:
            raise make_unknown_name_error("domain in tasks", domain, domains)
    return pair


def _parse_split(name: str, value: Any, classes: list[str]) -> Counts | Split:
    """Parse counts such as "10/5/8", or a mapping from each role to its classes."""
    if counts := parse_counts(str(value)):
        return counts
    if not isinstance(value, Mapping) or not all(isinstance(members, list) for members in value.values()):
        raise InputError(
            f"The split {name} must be counts such as 10/5/8, or list the classes that are {', '.join(_ROLES)}"
        )
    for role, members in value.items():
        if role not in _ROLES:
            raise make_unknown_name_error(f"role in the split {name}", role, _ROLES)
        if unknown := [member for member in members if member not in classes]:
            raise make_unknown_name_error(f"class in the split {name}", unknown[0], classes)
    split = Split(*(tuple(map(classes.index, value.get(role, ()))) for role in _ROLES))
    members = split.source + split.target_private
    if not split.shared or len(set(members)) < len(members):
        raise InputError(f"The split {name} needs a shared class, and may give each class one role only")
    return split
