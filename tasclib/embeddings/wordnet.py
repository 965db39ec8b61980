"""WordNet's nouns: built with nltk, shipped with the package, read without it.

To rebuild: `python -m tasclib.embeddings.wordnet DIRECTORY`, where DIRECTORY holds WordNet 3.0's `data.noun`.
"""

import gzip
import io
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tasclib.utils.storage import ASSETS, atomic_write, write_text


class Synset(NamedTuple):
    """One sense of a noun."""

    lemmas: list[str]  # the first is the sense's usual name
    counts: list[int]  # how often each lemma has this sense in WordNet's tagged texts
    parents: list[int]  # hypernyms, as indices into `load_synsets()`
    instance: bool  # a particular person, place or thing
    gloss: str


@cache
def load_nouns() -> tuple[str, ...]:
    """Load the search space: the first lemma of each noun synset, cut at its first dot."""
    return tuple((ASSETS / "nouns.txt").read_text(encoding="utf-8").splitlines())


@cache
def load_synsets() -> list[Synset]:
    """Load WordNet's noun synsets."""
    lines = gzip.decompress((ASSETS / "synsets.tsv.gz").read_bytes()).decode().splitlines()
    return [
        Synset(lemmas.split("|"), [*map(int, counts.split())], [*map(int, parents.split())], kind == "i", gloss)
        for lemmas, counts, parents, kind, gloss in (line.split("\t") for line in lines)
    ]


def build_assets(wordnet_directory: Path, output_directory: Path = ASSETS) -> None:
    """Write nouns.txt and synsets.tsv.gz to `output_directory`, from a copy of WordNet 3.0."""
    import nltk
    from nltk.corpus.reader.wordnet import WordNetCorpusReader

    class Reader(WordNetCorpusReader):
        """Read a bare copy such as Debian's, which lacks two files that nouns don't need."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{index} file{index} 0\n" for index in range(45)))
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            return None

    nltk.data.path.append(str(wordnet_directory))  # nltk reads only from directories on its path
    with warnings.catch_warnings(action="ignore"):  # of the missing multilingual data
        synsets = list(Reader(str(wordnet_directory), None).all_synsets("n"))
    indices = {synset: index for index, synset in enumerate(synsets)}
    names = dict.fromkeys(synset.name().split(".")[0].replace("_", " ") for synset in synsets)
    write_text(output_directory / "nouns.txt", "".join(f"{name}\n" for name in sorted(names) if name))
    lines = (
        (
            "|".join(name.lower().replace("_", " ") for name in synset.lemma_names()),
            " ".join(str(lemma.count()) for lemma in synset.lemmas()),
            " ".join(map(str, sorted(indices[parent] for parent in synset.hypernyms() + synset.instance_hypernyms()))),
            "i" if synset.instance_hypernyms() else "c",
            synset.definition(),
        )
        for synset in synsets
    )
    with atomic_write(output_directory / "synsets.tsv.gz") as partial_path:
        partial_path.write_bytes(gzip.compress("".join("\t".join(line) + "\n" for line in lines).encode(), mtime=0))


if __name__ == "__main__":
    build_assets(Path(sys.argv[1]))
