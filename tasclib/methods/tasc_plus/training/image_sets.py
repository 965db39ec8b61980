"""Labelled image sets as embeddings, from which many episodes can be sampled quickly."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tasclib.data.benchmarks import Benchmark
from tasclib.embeddings.vocabulary import Vocabulary
from tasclib.methods.tasc_plus.words import propose_nouns


class SetVocabulary(Vocabulary):
    """WordNet restricted to the nouns that some image of one set proposes. A fit with it is several times faster."""

    def __init__(self, full_vocabulary: Vocabulary, images: Tensor) -> None:
        self._full_vocabulary, self._rows = full_vocabulary, propose_nouns(images, full_vocabulary.bank)
        super().__init__(
            full_vocabulary.clip,
            full_vocabulary.template_set,
            full_vocabulary.mode,
            [full_vocabulary.nouns[row] for row in self._rows.tolist()],
        )

    @cached_property
    def bank(self) -> Tensor:
        """Unit vectors of those nouns, [nouns, D]."""
        return self._full_vocabulary.bank[self._rows]

    def with_wordnet(self) -> Vocabulary:
        """Return this vocabulary, which substitutes for WordNet."""
        return self


@dataclass(frozen=True, repr=False)
class ImageSet:
    """One data set under one encoder."""

    name: str
    encoder: str  # its title
    benchmark: Benchmark
    names: list[str]  # in label order
    domains: dict[str, tuple[Tensor, Tensor]]  # unit embeddings [N, D] and labels [N]
    vocabulary: Vocabulary

    @property
    def domain_pairs(self) -> list[tuple[str, str]]:
        """Each task's source and target."""
        return self.benchmark.get_tasks()
