"""`tasc data`: download or adopt a benchmark, and check it against the published counts."""

import os
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import pooch
import requests
from gdown.download import get_url_from_gdrive_confirmation
from tqdm import tqdm

from tasclib.data.benchmarks import BENCHMARKS, normalize_name
from tasclib.data.published import (
    find_dataset_directory,
    find_domain_directories,
    get_pointer_path,
    list_domain_images,
    read_class_names,
)
from tasclib.errors import InputError, format_truncated_list, make_unknown_name_error
from tasclib.utils.progress import log_once
from tasclib.utils.storage import get_data_directory, translate_write_errors, write_bytes

MAX_UNPACKED_BYTES = 50 * 2**30
TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Download:
    """One published file of a benchmark."""

    name: str
    url: str
    checksum: str | None = None  # None where the publishers give none


_DRIVE = "https://drive.google.com/uc?id="
_VISDA, _DOMAINNET = "http://csr.bu.edu/ftp/visda17/clf/", "http://csr.bu.edu/ftp/visda/2019/multi-source/"
DOWNLOADS = {
    "office31": [
        Download(
            "domain_adaptation_images.tar.gz",
            _DRIVE + "0B4IapRTv9pJ1WGZVd1VDMmhwdlE&resourcekey=0-gNMHVtZfRAyO_t2_WrOunA",
            "md5:1b536d114869a5a8aa4580b89e9758fb",
        )
    ],
    "officehome": [
        Download(
            "OfficeHomeDataset_10072016.zip",
            _DRIVE + "0B81rNlvomiwed0V1YUxQdC1uOTg&resourcekey=0-2SNWq0CDAuWOBRRBL7ZZsw",
            "md5:b1c14819770c4448fd5b6d931031c91c",
        )
    ],
    "visda": [Download(name, _VISDA + name) for name in ("train.tar", "validation.tar")],
    "domainnet": [
        Download(
            "painting.zip",
            _DOMAINNET + "groundtruth/painting.zip",
            "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
        ),
        Download(
            "real.zip", _DOMAINNET + "real.zip", "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63"
        ),
        Download(
            "sketch.zip", _DOMAINNET + "sketch.zip", "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc"
        ),
        *(
            Download(f"{domain}_train.txt", f"{_DOMAINNET}domainnet/txt/{domain}_train.txt")
            for domain in BENCHMARKS["domainnet"].domains
        ),
    ],
}


def install_dataset(
    dataset: str, copy: Path | None = None, downloads: Sequence[Download] | None = None
) -> dict[str, int]:
    """Make a benchmark available under the data directory, and return each domain's image count.

    Parameters
    ----------
    dataset
        A key of `DOWNLOADS`.
    copy
        An existing directory or archive of the benchmark. A directory is linked, and never moved or changed.
    downloads
        The files to download in place of `DOWNLOADS[dataset]`.
    """
    if dataset not in DOWNLOADS:
        raise make_unknown_name_error("dataset", dataset, DOWNLOADS)
    if copy is not None:
        copy = copy.expanduser()
        if not copy.exists():
            raise InputError(f"There is no file or directory {copy}")
        return _link_copy(dataset, copy.resolve()) if copy.is_dir() else _install_archives(dataset, [copy])
    if existing := find_dataset_directory(dataset):
        return _check_copy(dataset, existing)
    return _install_archives(dataset, [_fetch_file(item) for item in downloads or DOWNLOADS[dataset]])


def _check_copy(dataset: str, root: Path) -> dict[str, int]:
    """Return each domain's image count, or raise an InputError that names everything missing."""
    benchmark, directories = BENCHMARKS[dataset], find_domain_directories(dataset, root)
    if missing := [name for name in benchmark.domains if name not in directories]:
        raise InputError(f"{root} has no directory for {benchmark.title}'s {format_truncated_list(missing)}")
    classes, counts, errors = read_class_names(dataset, directories), {}, []
    for name, published_count in benchmark.domains.items():
        by_class, missing_files = list_domain_images(dataset, directories[name])
        counts[name] = sum(map(len, by_class.values()))
        nonempty = {normalize_name(key) for key, paths in by_class.items() if paths}
        # DomainNet's official lists define its contents, and leave one class of painting empty.
        empty = [] if dataset == "domainnet" else [key for key in classes if normalize_name(key) not in nonempty]
        if published_count not in (None, counts[name]):
            errors.append(f"{name} has {counts[name]:,} images, not the published {published_count:,}")
        if empty or missing_files:
            errors.append(f"{name} lacks {format_truncated_list(empty + missing_files)}")
    if errors:
        raise InputError(f"{benchmark.title} in {root} is not complete: " + "; ".join(errors))
    return counts


def _link_copy(dataset: str, copy: Path) -> dict[str, int]:
    """Check `copy`, and link the parent of its domain directories into the data directory."""
    counts = _check_copy(dataset, copy)
    link_target = next(iter(find_domain_directories(dataset, copy).values())).parent
    existing = find_dataset_directory(dataset) if get_pointer_path(dataset).exists() else None
    if not link_target.resolve().is_relative_to((existing or get_data_directory() / dataset).resolve()):
        destination = _reserve_destination(dataset)
        try:
            destination.symlink_to(link_target, target_is_directory=True)
        except OSError:  # Windows requires a privilege for links, and some file systems have none
            write_bytes(get_pointer_path(dataset), os.fsencode(link_target))
    return counts


def _reserve_destination(dataset: str) -> Path:
    """Return the unused path of `dataset` under the data directory, or raise InputError if it is in use."""
    destination = get_data_directory() / dataset
    with translate_write_errors(destination.parent):
        if not destination.is_symlink() and destination.is_dir() and not any(destination.iterdir()):
            destination.rmdir()
    for path in (destination, get_pointer_path(dataset)):
        if os.path.lexists(path):
            raise InputError(f"{path} exists already. Move it away first.")
    return destination


def _download_url(url: str, output_file: str, _: Any, name: str) -> None:
    """Announce a download with its size, then run it. The first three parameters are those of a pooch downloader.

    Google Drive asks to confirm a large file. `gdown.download` handles that too, but it rebuilds the URL from the
    file's id, which drops the `resourcekey` that old links need.
    """
    with requests.Session() as session:
        response = session.get(url, stream=True, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        if url.startswith(_DRIVE) and response.headers.get("Content-Type", "").startswith("text/html"):
            url = _copy_resource_key(url, get_url_from_gdrive_confirmation(response.text))
            response = session.get(url, stream=True, timeout=TIMEOUT_SECONDS)
            response.raise_for_status()
        byte_count = int(response.headers.get("Content-Length", 0))
        size = tqdm.format_sizeof(byte_count, "B") if byte_count else "size not given by the server"
        log_once(f"Downloading {name} ({size}) from {urlsplit(url).hostname} to {Path(output_file).parent}")
        with response, open(output_file, "wb") as file, tqdm.wrapattr(file, "write", byte_count, desc=name) as output:
            for chunk in response.iter_content(_CHUNK_BYTES):
                output.write(chunk)


def _copy_resource_key(original_url: str, url: str) -> str:
    """Return `url` with the `resourcekey` of `original_url`, if that has one."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    if key := dict(parse_qsl(urlsplit(original_url).query)).get("resourcekey"):
        query["resourcekey"] = key
    return parts._replace(query=urlencode(query)).geturl()


def _fetch_file(item: Download) -> Path:
    """Return the verified file in `downloads/`, downloading it unless it is already there."""
    directory = get_data_directory() / "downloads"
    downloader = partial(_download_url, name=item.name)
    try:
        return Path(pooch.retrieve(item.url, item.checksum, item.name, directory, downloader=downloader))
    except Exception as error:
        raise InputError(
            f"Can't get {item.name}: {error}\nDownload it from {item.url}, put it in {directory}, and run this again."
        ) from error


def _install_archives(dataset: str, files: Sequence[Path]) -> dict[str, int]:
    """Unpack into a temporary directory, and move that into the data directory once it passes the check."""
    destination = _reserve_destination(dataset)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=destination.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / dataset
        for file in files:
            _unpack_file(file, staging_directory)
        counts = _check_copy(dataset, staging_directory)
        staging_directory.rename(destination)
    return counts


def _unpack_file(file: Path, directory: Path) -> None:
    """Extract an archive or copy a list. zipfile, and tarfile's data filter, keep members inside `directory`."""
    try:
        if file.suffix == ".txt":
            write_bytes(directory / file.name, file.read_bytes())
        elif file.suffix.lower() == ".zip":
            with zipfile.ZipFile(file) as archive:
                _check_unpacked_size(file, sum(member.file_size for member in archive.infolist()))
                archive.extractall(directory)
        else:
            with tarfile.open(file) as tar:
                _check_unpacked_size(file, sum(member.size for member in tar))
                tar.extractall(directory, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"Can't unpack {file}: {error}. If it is damaged, delete it and try again.") from error


def _check_unpacked_size(file: Path, byte_count: int) -> None:
    if byte_count > MAX_UNPACKED_BYTES:
        raise InputError(f"{file} unpacks to over {MAX_UNPACKED_BYTES // 2**30} GB, more than any of these benchmarks")
