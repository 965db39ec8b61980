"""Rebuilding the embeddings that ship with the package: `python -m tasclib.experiments.shipping --help`."""

import argparse

import numpy as np
import torch.nn.functional as F

from tasclib.config import Config
from tasclib.data import shipped
from tasclib.data.datasets import find_benchmark, read_catalogue
from tasclib.data.names import get_class_words
from tasclib.embeddings import bundled_text_embeddings, wordnet
from tasclib.embeddings.clip import load_clip
from tasclib.embeddings.images import embed_files, get_image_store
from tasclib.embeddings.vocabulary import load_vocabulary
from tasclib.errors import MissingDataError
from tasclib.experiments.task import load_task
from tasclib.methods import tasc, tasc_plus


def build_images(dataset: str) -> None:
    """Embed a data set under `TASC_DATA` with the paper's CLIP."""
    clip = load_clip(Config().encoder)
    catalogue = read_catalogue(dataset, tuple(find_benchmark(dataset).domains))
    embeddings = {}
    for name, domain in catalogue.domains.items():
        if domain.paths is None:
            raise MissingDataError(dataset, downloadable=dataset == "office31")
        embed_files(clip, domain.paths, domain.digests).require_all(domain.paths)
        half_vectors = get_image_store(clip).read(domain.digests)
        embeddings[name] = np.stack([half_vectors[key] for key in domain.digests])
    shipped.write_embeddings(dataset, catalogue, embeddings)


def build_bank(model: str) -> None:
    """Embed WordNet's nouns in the model's default templates. It takes about a quarter of an hour."""
    config = Config(model=model)
    vocabulary = load_vocabulary(config, nouns=list(wordnet.load_nouns()))  # a list bypasses the bundled bank
    bundled_text_embeddings.write_bank(
        bundled_text_embeddings.get_bank_path(vocabulary.clip.weights), vocabulary.bank.numpy()
    )


def build_names() -> None:
    """Embed the shipped sets' class names, and the nouns that the demo selects, with the paper's CLIP."""
    config, names = Config(), []
    for dataset in shipped.NAMES:
        catalogue = shipped.load_catalogue(dataset)
        names += get_class_words(catalogue.classes, catalogue.class_names, need_names=False)
    problem = load_task(config).problem
    names += tasc.find_centres(problem, config).nouns
    names += tasc_plus.fit(problem, Config(method="tasc_plus")).concepts
    names = sorted(set(names))
    vectors = F.normalize(problem.vocabulary.compute_mean_embeddings(names, problem.vocabulary.templates))
    bundled_text_embeddings.write_names(bundled_text_embeddings.get_names_path(shipped.WEIGHTS), names, vectors.numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Rebuild embeddings that ship with the package.")
    parser.add_argument("--images", nargs="+", default=[], choices=shipped.NAMES, metavar="DATASET")
    parser.add_argument("--bank", choices=[weights.split("/")[0] for weights in bundled_text_embeddings.TEMPLATES])
    parser.add_argument("--names", action="store_true")
    arguments = parser.parse_args()
    for dataset_name in arguments.images:
        build_images(dataset_name)
    if arguments.bank:
        build_bank(arguments.bank)
    if arguments.names:
        build_names()
