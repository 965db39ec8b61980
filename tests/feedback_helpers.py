"""Small tasks for the estimator's tests, from the shipped embeddings."""

import numpy as np
from helpers import CLIP

from tasclib import TASC
from tasclib.data import shipped

SOURCE_CLASSES = ("bike", "calculator", "mug")
TARGET_CLASSES = (*SOURCE_CLASSES, "scissors", "stapler")


def load_embeddings(dataset, domain, classes, count=None, start=0):
    """Return up to `count` embeddings of each class, from its image `start` on, and their labels."""
    catalogue = shipped.load_catalogue(dataset)
    labels = np.array(catalogue.classes)[catalogue.domains[domain].labels]
    indices = np.concatenate([np.flatnonzero(labels == name)[start:][:count] for name in classes])
    return shipped.load_vectors(dataset, domain)[indices].astype(np.float32), labels[indices]


def load_source(count=6):
    return load_embeddings("office31", "amazon", SOURCE_CLASSES, count)


def load_target(count=8, start=0):
    return load_embeddings("office31", "webcam", TARGET_CLASSES, count, start)


def fit_small_model(**arguments):
    """Fit on 18 source and 40 target images. Rows 0, 8, 16, 24 and 32 begin the `TARGET_CLASSES`."""
    return TASC(model=CLIP, **arguments).fit(load_source(), load_target()[0])
