"""The embedding cache: its keys, resumption, corruption and write errors."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from helpers import NOUNS, make_image, make_unit_vectors, write_images, write_source_and_target

from tasclib import TASC, Config, InputError
from tasclib.embeddings import images, vocabulary
from tasclib.embeddings.clip import Clip
from tasclib.embeddings.code_digest import compute_embedding_code_digest
from tasclib.embeddings.store import VectorStore
from tasclib.utils import imports
from tasclib.utils.storage import PACKAGE, write_text

WRITERS = [
    lambda directory: VectorStore(directory).write({"a": torch.ones(9_000)}),
    lambda directory: write_text(directory / "a", "x" * 9_000),
]


@pytest.mark.parametrize(
    ("filename", "addition", "changes_key"),
    [
        ("data/intensity.py", "GAIN = 2", True),
        ("data/pixels.py", "GAIN = 2", True),
        ("embeddings/towers.py", "GAIN = 2", True),
        ("embeddings/towers.py", "# a comment", False),
        ("data/download.py", "RETRY_COUNT = 2", False),
    ],
)
def test_cache_key_covers_decoding_and_encoding_code(tmp_path, monkeypatch, filename, addition, changes_key):
    package = shutil.copytree(PACKAGE, tmp_path / "tasclib", ignore=shutil.ignore_patterns("assets", "__pycache__"))
    monkeypatch.setattr(imports, "PACKAGE", package)
    module = Clip.__module__, package / "embeddings" / "clip.py"
    assert compute_embedding_code_digest(*module) == Clip.code_digest
    with (package / filename).open("a") as file:
        file.write(f"\n{addition}\n")
    assert (compute_embedding_code_digest(*module) != Clip.code_digest) == changes_key


def test_changed_code_digest_selects_another_store(tiny, monkeypatch):
    original_path = images.get_image_store(Clip(Config(**tiny).encoder)).path
    monkeypatch.setattr(Clip, "code_digest", "edited")
    assert images.get_image_store(Clip(Config(**tiny).encoder)).path != original_path


def test_only_new_contents_are_encoded_and_an_interrupted_run_resumes(tiny, tmp_path, monkeypatch):
    clip, directory, encoded_paths = Clip(Config(**tiny).encoder), write_images(tmp_path / "images", 10), []
    extract, paths = clip.extract_file_features, [str(directory / f"{index}.png") for index in range(10)]

    def extract_and_record(files, interrupt_index=None):
        for index, features in enumerate(extract(files)):
            if index == interrupt_index:
                raise KeyboardInterrupt
            encoded_paths.append(files[index])
            yield features

    monkeypatch.setattr(images, "WRITE_BATCH_SIZE", 4)
    monkeypatch.setattr(clip, "extract_file_features", lambda files: extract_and_record(files, interrupt_index=4))
    with pytest.raises(KeyboardInterrupt):
        images.embed_files(clip, paths)
    monkeypatch.setattr(clip, "extract_file_features", extract_and_record)
    original = images.embed_files(clip, paths).vectors
    assert encoded_paths == paths

    status = os.stat(paths[2])
    make_image(77).save(paths[2])
    os.utime(paths[2], ns=(status.st_atime_ns, status.st_mtime_ns))
    updated = images.embed_files(clip, paths).vectors
    assert encoded_paths[10:] == [paths[2]]
    assert (original != updated).any(1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.97])
def test_truncated_cache_files_are_recomputed(tiny, tmp_path, retained_fraction):
    source, target = write_source_and_target(tmp_path)
    settings = tiny | {"K0": 5, "rounds": 2, "warm_rounds": 0, "steps": 2, "batch_size": 2}

    def fit_and_predict():
        vocabulary._loaded.clear()
        model = TASC("tasc", "short", vocabulary=NOUNS, templates=["a {}"], settings=settings)
        return model.fit(source, target).predict(target)

    expected = fit_and_predict()
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert {".sqlite", ".npy", ".json", ".pt"} <= {path.suffix for path in files}
    for path in files:
        os.truncate(path, int(retained_fraction * path.stat().st_size))
    assert fit_and_predict().equals(expected)


def test_concurrent_writes_are_read_through_the_index_with_a_rollback_journal(tmp_path, monkeypatch):
    store, vectors, statements, connect = VectorStore(tmp_path), make_unit_vectors(40, 8), [], sqlite3.connect
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: store.write({str(row): vectors[row]}), range(40)))

    def connect_and_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_and_trace)
    stored = store.read([*map(str, range(2_000))])
    assert len(stored) == 40 and torch.equal(torch.tensor(stored["7"]), vectors[7].half())
    with closing(connect(store.path)) as database:
        plans = [database.execute(f"EXPLAIN QUERY PLAN {statement}").fetchone()[-1] for statement in statements]
        assert plans and all("USING INDEX" in plan for plan in plans)
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


@pytest.mark.parametrize("write", WRITERS)
def test_write_error_names_an_invalid_directory(tmp_path, write):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"^Can't write in .*$") as error:
        write(tmp_path / "file" / "child")
    assert f"in {tmp_path / 'file' / 'child'}: " in str(error.value)


@pytest.mark.parametrize("write", WRITERS)
def test_write_error_names_a_full_directory(tmp_path, write):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=rf"^Can't write in {tmp_path}: .*$"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            write(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
