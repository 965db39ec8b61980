"""TANL (arXiv 2603.25250): the negative words are those that unknown images activate more than known ones do.

The whole target is one batch, so that each image is then scored alone. The noun bank is the corpus, and the
threshold is a mixture's, as for MCM.
"""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tasclib.baselines import zero_shot_scores
from tasclib.baselines.zero_shot_scores import LOGIT_SCALE, compute_class_share, score_in_batches
from tasclib.config import Config
from tasclib.embeddings.image_encoder import ImageEncoder
from tasclib.methods.model import Model, Prediction, State
from tasclib.problem import Problem

NEGATIVE_COUNT, IMAGES_PER_NOISE_TYPE, OTSU_STEP = 1_000, 3, 0.01
_BATCH_SIZE = 256


def make_noise_images(size: int, seed: int) -> list[Image.Image]:
    """Sample RGB images of Gaussian, uniform, Poisson, gamma and binary noise, each scaled to the full range."""
    rng, shape = np.random.default_rng(seed), (IMAGES_PER_NOISE_TYPE, size, size, 3)
    samples = rng.normal(size=shape), rng.random(shape), rng.poisson(5, shape), rng.gamma(2, size=shape)
    arrays = np.concatenate([*samples, rng.integers(2, size=shape)])
    return [Image.fromarray((255 * (array - array.min()) / np.ptp(array)).astype(np.uint8)) for array in arrays]


@lru_cache(maxsize=3)
def embed_noise(encoder: ImageEncoder, seed: int) -> Tensor:
    """Embed the noise images, [15, D]. The result is cached, since it costs more than the rest of a small fit."""
    images = make_noise_images(encoder.image_size, seed)
    return encoder.encode_pixels(torch.stack([encoder.preprocess(image) for image in images]))


def compute_mean_activation(features: Tensor, class_embeddings: Tensor, bank: Tensor) -> Tensor:
    """Average over `features` [N, D] their softmax over the classes and the bank, restricted to the bank [nouns]."""
    words = torch.cat([class_embeddings, bank])
    total = torch.zeros(len(words))
    for batch in features.split(_BATCH_SIZE):
        total += (LOGIT_SCALE * batch @ words.T).softmax(1).sum(0)
    return total[len(class_embeddings) :] / len(features)


def rank_negatives(known: Tensor, unknown: Tensor, class_embeddings: Tensor, bank: Tensor) -> dict[str, Tensor]:
    """Return a state with the words that `unknown` [N, D] activates most above `known` [M, D], the best first."""
    known_mean, unknown_mean = (compute_mean_activation(side, class_embeddings, bank) for side in (known, unknown))
    indices = (unknown_mean - known_mean).topk(min(NEGATIVE_COUNT, len(bank))).indices
    return {"classes": class_embeddings, "negatives": bank[indices]}


def compute_score(state: State, features: Tensor) -> Tensor:
    """Average over j the class names' share of the softmax against the first j negative words."""
    negative_logits = LOGIT_SCALE * features @ state["negatives"].T
    return compute_class_share(state, features, negative_logits.logcumsumexp(1)).mean(1)


def find_otsu_threshold(scores: Tensor) -> float:
    """Find the grid point with the least within-group variance of `scores` [N] in [0, 1]; the middle one of ties."""
    values, thresholds = scores.double().numpy(), np.arange(OTSU_STEP, 1, OTSU_STEP)
    groups = ((values[values < threshold], values[values >= threshold]) for threshold in thresholds)
    variances = np.array([sum(len(group) * group.var() for group in pair if len(group)) for pair in groups])
    ties = thresholds[variances == variances.min()]
    return float(ties[len(ties) // 2])


def fit(problem: Problem, config: Config) -> Model:
    """Rank the words by the class names and noise, then again by the target images that this ranking is sure of."""
    vocabulary = problem.vocabulary
    class_embeddings = vocabulary.embed(problem.classes)
    noise = embed_noise(problem.image_encoder, config.seed)
    state = rank_negatives(class_embeddings, noise, class_embeddings, vocabulary.bank)

    scores = score_in_batches(state, compute_score, torch.cat([problem.target, class_embeddings, noise]))
    threshold, target_scores = find_otsu_threshold(scores), scores[: len(problem.target)]
    known, unknown = problem.target[target_scores > (1 + threshold) / 2], problem.target[target_scores < threshold / 2]
    known, unknown = known if len(known) else class_embeddings, unknown if len(unknown) else noise
    state = rank_negatives(known, unknown, class_embeddings, vocabulary.bank)
    return zero_shot_scores.fit_threshold(state, compute_score, problem.target)


def predict(state: State, features: Tensor) -> Prediction:
    """Assign unit `features` [N, D] the nearest class name, and reject those below the threshold."""
    return zero_shot_scores.predict_by_score(state, compute_score, features)
