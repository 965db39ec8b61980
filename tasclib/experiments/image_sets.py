"""Load a labelled data set as an `ImageSet`, for the training and the studies of TASC+."""

import torch

from tasclib.config import Config
from tasclib.data.benchmarks import BENCHMARKS, SAMPLES
from tasclib.experiments.task import load_task
from tasclib.methods.tasc_plus.training.image_sets import ImageSet, SetVocabulary


def load_image_set(name: str, model: str) -> ImageSet:
    """Load Office-31, PACS or a sample. An encoder other than the paper's CLIP needs the images under `TASC_DATA`."""
    benchmark, domains = (BENCHMARKS | SAMPLES)[name], {}
    for source, target in benchmark.get_tasks():
        if source not in domains or target not in domains:
            config = Config(method="tasc_plus", dataset=name, scenario="CDA", source=source, target=target, model=model)
            task = load_task(config)
            domains[source] = task.problem.source, task.problem.labels
            domains[target] = task.problem.target, torch.from_numpy(task.truth)
    vocabulary = SetVocabulary(task.problem.vocabulary, torch.cat([vectors for vectors, _ in domains.values()]))
    return ImageSet(name, config.encoder.title, benchmark, task.names, domains, vocabulary)
