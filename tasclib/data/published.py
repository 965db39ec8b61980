"""Reading the published benchmarks from any of their common layouts under the data directory."""

import os
import warnings
from pathlib import Path

from tasclib.data.benchmarks import BENCHMARKS, normalize_name
from tasclib.data.catalogue import Catalogue, Domain
from tasclib.data.directories import find_class_root, list_images_by_class, list_subdirectories
from tasclib.data.image_formats import is_standard_image
from tasclib.errors import InputError, MissingDataError, format_truncated_list
from tasclib.utils.storage import get_data_directory

_MAX_DOMAIN_DEPTH = 3
_ALIASES = {
    "office31": ("office", "domainadaptationimages", "originalimages"),
    "officehome": ("officehomedataset10072016", "officehomedataset"),
    "visda": ("visda2017", "visda17", "visdac"),
    "train": ("synthetic", "syn"),
    "validation": ("real", "val"),
}


def _has_name(path: Path, name: str) -> bool:
    return normalize_name(path.name) in (normalize_name(name), *_ALIASES.get(name, ()))


def get_pointer_path(dataset: str) -> Path:
    """Return the text file that holds an adopted copy's path where symbolic links are not permitted."""
    return get_data_directory() / f"{dataset}.path"


def find_dataset_directory(dataset: str) -> Path | None:
    """Find a published benchmark under the data directory, by its name, an alias or its pointer file."""
    root = get_data_directory()
    candidates = [path for path in list_subdirectories(root) if _has_name(path, dataset)] if root.is_dir() else []
    candidates.sort(key=lambda path: path.name != dataset)
    if (pointer := get_pointer_path(dataset)).is_file():
        candidates.insert(0, Path(os.fsdecode(pointer.read_bytes())))
    return next((path for path in candidates if path.is_dir() and find_domain_directories(dataset, path)), None)


def find_domain_directories(dataset: str, root: Path) -> dict[str, Path]:
    """Map domain names to directories, at the shallowest level under `root` that has any."""
    level = [root]
    for _ in range(_MAX_DOMAIN_DEPTH):
        level = [child for directory in level for child in list_subdirectories(directory)]
        if domains := {name: path for name in BENCHMARKS[dataset].domains for path in level if _has_name(path, name)}:
            return domains
    return {}


def _find_train_list(domain_directory: Path) -> Path:
    """Find DomainNet's `<domain>_train.txt`, also beside the target of a link to an adopted copy."""
    name = f"{domain_directory.name.lower()}_train.txt"
    parents = domain_directory.parent, domain_directory.parent.resolve(), domain_directory.resolve().parent
    for parent in parents:
        for directory in (parent, parent / "txt", parent.parent, parent.parent / "txt"):
            if (directory / name).is_file():
                return directory / name
    raise InputError(f"DomainNet needs the official list {name}. Put it in {domain_directory.parent}.")


def list_domain_images(dataset: str, directory: Path) -> tuple[dict[str, list[str]], list[str]]:
    """Return a domain's images by class, and the files in its official list that `directory` lacks."""
    by_class = {name: [*filter(is_standard_image, paths)] for name, paths in list_images_by_class(directory).items()}
    if dataset != "domainnet":
        return by_class, []
    lines = _find_train_list(directory).read_text(encoding="utf-8-sig").split("\n")
    listed = {tuple(line.rsplit(maxsplit=1)[0].split("/")[-2:]) for line in lines if line.strip()}
    present = {(name, os.path.basename(path)): path for name, paths in by_class.items() for path in paths}
    by_class = {name: [] for name in by_class}
    for (name, _), path in (item for item in present.items() if item[0] in listed):
        by_class[name].append(path)
    return by_class, sorted("/".join(entry) for entry in listed - present.keys())


def read_class_names(dataset: str, directories: dict[str, Path]) -> list[str]:
    """Return the class names of all domains, in label order. DomainNet's painting lacks one class."""
    benchmark = BENCHMARKS[dataset]
    names: dict[str, str] = {}
    for directory in directories.values():
        names |= {normalize_name(path.name): path.name for path in list_subdirectories(find_class_root(directory))}
    if len(names) != benchmark.class_count:
        missing = [name for name in benchmark.leading_classes if normalize_name(name) not in names]
        raise InputError(
            f"{benchmark.title} has {benchmark.class_count} classes, "
            f"but {format_truncated_list(directories.values())} hold {len(names)}."
            + (f" Missing: {format_truncated_list(missing)}." if missing else "")
        )
    return benchmark.sort_class_names(names.values())


def read_published(dataset: str, root: Path | None, domains: tuple[str, ...]) -> Catalogue:
    """Read `domains` of the benchmark in `root`, and warn if an image count differs from the published one."""
    benchmark = BENCHMARKS[dataset]
    domains = tuple(dict.fromkeys(part for name in domains for part in benchmark.list_pooled_domains(name)))
    directories = find_domain_directories(dataset, root) if root else {}
    if missing := [name for name in domains if name not in directories]:
        detail = f" ({format_truncated_list(missing)})" if directories else ""
        raise MissingDataError(dataset, detail, downloadable=dataset != "pacs")
    classes, domain_by_name = read_class_names(dataset, directories), {}
    labels = {normalize_name(name): label for label, name in enumerate(classes)}
    for name in domains:
        by_class, _ = list_domain_images(dataset, directories[name])
        files = [(path, labels[normalize_name(key)]) for key, paths in by_class.items() for path in paths]
        domain_by_name[name] = Domain.from_files(files)
        if benchmark.domains[name] not in (None, len(files)):
            counts = f"{len(files):,} images, not the published {benchmark.domains[name]:,}"
            warnings.warn(f"{benchmark.title}'s {name} has {counts}: see `tasc data {dataset}`", stacklevel=2)
    return Catalogue(benchmark, classes, domain_by_name)
