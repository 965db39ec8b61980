"""Atomic writes, source digests and cached values."""

import pytest

from tasclib.utils.storage import atomic_write, compute_source_digest, load_or_compute_json, write_text

SOURCE = 'def scale(x, factor=2):\n    return f"{x * factor:.1f}"\n'


def test_failed_write_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(KeyError), atomic_write(tmp_path / "a.txt") as partial:
        partial.write_text("new")
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("source", "is_same"),
    [
        (f'"""A module."""\n\n# A comment.\n{SOURCE}', True),
        ("def scale(\r\n\tx,\r\n\tfactor = 0x2,\r\n):\r\n\t'Scale.'\r\n\treturn (f'{x*factor:.1f}')", True),
        (SOURCE.replace("2", "2.0"), False),
        (SOURCE.replace("2", "0"), False),
        (SOURCE.replace("*", "+"), False),
        (SOURCE.replace(".1f", ".2f"), False),
        (SOURCE + "(", False),
    ],
)
def test_source_digest_covers_only_code(source, is_same, tmp_path):
    write_text(tmp_path / "a.py", SOURCE)
    write_text(tmp_path / "b.py", source)
    assert (compute_source_digest(tmp_path / "a.py") == compute_source_digest(tmp_path / "b.py")) == is_same


@pytest.mark.parametrize("content", ["", '{"value": 1', "[1]", '{"value": 1}'])
def test_damaged_cache_entry_is_computed_again(content, tmp_path):
    write_text(tmp_path / "entry.json", content)
    assert [load_or_compute_json(tmp_path / "entry.json", compute) for compute in (lambda: 2, lambda: 3)] == [2, 2]
