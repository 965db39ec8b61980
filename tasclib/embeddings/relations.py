"""WordNet lookups: a word's senses, its hypernyms and its gloss."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from tasclib.embeddings.wordnet import load_synsets


@cache
def _load_senses_by_lemma() -> dict[str, list[int]]:
    """Rank each lemma's synsets: by frequency, then those in which it is the first lemma."""
    ranked = defaultdict(list)
    for synset_index, synset in enumerate(load_synsets()):
        for index, (lemma, count) in enumerate(zip(synset.lemmas, synset.counts)):
            ranked[lemma].append((-count, index > 0, synset.instance, synset_index))
    return {lemma: [entry[-1] for entry in sorted(entries)] for lemma, entries in ranked.items()}


@cache
def _find_ancestors(synset_index: int) -> frozenset[int]:
    return frozenset({synset_index}).union(*map(_find_ancestors, load_synsets()[synset_index].parents))


def find_senses(name: str) -> list[int]:
    """Return the ranked synsets of `name` as spelt, else without spaces ("back pack"), else without a plural s."""
    name, senses_by_lemma = name.lower(), _load_senses_by_lemma()
    spellings = (name, name.replace(" ", ""), name.removesuffix("s"))
    return next((senses_by_lemma[word] for word in spellings if word in senses_by_lemma), [])


def find_hyponym_pairs(names: Sequence[str], nouns: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (name, noun) index pairs in which the noun is a synonym or a hyponym of the name.

    Any sense of the name counts, but only the likeliest sense of the noun: a rare sense of "dog" is a kind of person.
    """
    names_by_synset = defaultdict(list)
    for index, name in enumerate(names):
        for synset_index in find_senses(name):
            names_by_synset[synset_index].append(index)
    noun_ancestors = (
        (index, _find_ancestors(senses[0])) for index, noun in enumerate(nouns) if (senses := find_senses(noun))
    )
    return sorted(
        {
            (name_index, index)
            for index, synset_indices in noun_ancestors
            for synset_index in synset_indices & names_by_synset.keys()
            for name_index in names_by_synset[synset_index]
        }
    )


def get_gloss(noun: str) -> str:
    """Return the gloss of the likeliest physical sense, preferring an object to a person: a "printer" is a machine."""
    object_index, person_index = find_senses("physical object")[0], find_senses("person")[0]
    synset_indices = sorted(
        find_senses(noun),
        key=lambda synset_index: (
            object_index not in _find_ancestors(synset_index),
            person_index in _find_ancestors(synset_index),
        ),
    )
    return load_synsets()[synset_indices[0]].gloss if synset_indices else ""
