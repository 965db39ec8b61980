"""Gaussian-process classification, with the method's own predictions as the prior mean.

An image's log-probabilities over the classes and "unknown" become f(x) + sum_j k(x, x_j) a_j, where j runs over the
corrected images. The coefficients a_j are the posterior's mode. A label that the method already predicted with
confidence has a_j near zero, and changes nothing. The constants were set on Office-31, gtsrb and seedlings.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tasclib.app.feedback.outputs import CachedPredictions

UNKNOWN = -1  # as a class index; it is also the last column of a matrix of probabilities
LABEL_SMOOTHING = 0.005  # the probability mass that is spread evenly, so that any prediction can be overturned
# A new class has the odds of "unknown" at NEW_CLASS_MARGIN below its examples' cosine to their centre. The odds grow
# by a factor e per NEW_CLASS_TEMPERATURE of cosine, and an image's probability of "known" counts with a lower weight.
NEW_CLASS_MARGIN, NEW_CLASS_TEMPERATURE, NEW_CLASS_KNOWN_WEIGHT = 0.33, 0.08, 0.3
MIN_BORDER_COSINE = 0.4  # for a new class whose examples are very dissimilar
LENGTH_NEIGHBOUR_RANK = 10  # the near kernel's length scale is the median distance to this neighbour in the target
FAR_LENGTH = 0.4  # a cosine distance
# Prior variances, in logits squared: among near images, among distant ones, and among those of one predicted class
NEAR_VARIANCE, FAR_VARIANCE, CLASS_VARIANCE = 2.0, 9.0, 0.4
MAX_TRAINING_CORRECTIONS = 1_000  # the latest ones; earlier ones only fix their own labels
_ITERATION_COUNT, _LENGTH_SAMPLE_SIZE, _MIN_LENGTH, _EPSILON = 100, 2_000, 0.02, 1e-6


class PriorConcept(NamedTuple):
    """An accepted concept of model format 3: the prior of its images within `min_cosine` of `centre` is one class."""

    concept: int
    class_index: int
    centre: Tensor  # [D']
    min_cosine: float

    @classmethod
    def from_members(cls, concept: int, class_index: int, members: CachedPredictions) -> Self:
        """Build the smallest cap around the members' centre that contains them all."""
        embeddings = members.embedding.double()
        centre = F.normalize(embeddings.mean(0), dim=0)
        return cls(concept, class_index, centre, float((embeddings @ centre).min()) - _EPSILON)


def compute_kernel_length(target: CachedPredictions) -> float:
    """Return the median cosine distance from an image to its neighbour at `LENGTH_NEIGHBOUR_RANK`."""
    sample = target.embedding[:: max(1, len(target) // _LENGTH_SAMPLE_SIZE)].float()
    cosines = (sample @ sample.T).topk(min(LENGTH_NEIGHBOUR_RANK + 1, len(sample))).values
    return max(_MIN_LENGTH, float(1 - cosines[:, -1].median()))


def compute_kernel(first: CachedPredictions, second: CachedPredictions, length: float) -> Tensor:
    """Return the prior covariance [N, M] of the changes in two images' logits."""
    distances = (1 - first.embedding.double() @ second.embedding.double().T).clamp_min(0)
    is_same_class = first.closed[:, None] == second.closed
    near, far = (-distances / length).exp(), (-distances / FAR_LENGTH).exp()
    return NEAR_VARIANCE * near + FAR_VARIANCE * far + CLASS_VARIANCE * is_same_class


def compute_border_cosine(example_cosine: Tensor) -> Tensor:
    """Return the cosine to its centre at which a new class ends, from its examples' typical cosine."""
    return (example_cosine - NEW_CLASS_MARGIN).clamp_min(MIN_BORDER_COSINE)


@dataclass(frozen=True, repr=False)
class Update:
    """The fitted classifier. Its C columns are the source classes, then the new classes, then "unknown"."""

    corrected: CachedPredictions
    labels: Tensor  # [corrected], class indices
    columns: Tensor  # [C], the class index of each column
    source_class_count: int
    kernel_length: float
    prior_concepts: tuple[PriorConcept, ...]
    coefficients: Tensor  # [n, C], of the latest n corrections

    def encode_one_hot(self, labels: Tensor) -> Tensor:
        """Convert class indices [N] to probabilities [N, C]."""
        return (labels[:, None] == self.columns).double()

    def compute_prior(self, images: CachedPredictions) -> Tensor:
        """Return the method's own log-probabilities [N, C], with a column for each new class."""
        known = images.score.double()[:, None]
        by_new_class = self._compute_new_class_odds(images) * (1 - known + NEW_CLASS_KNOWN_WEIGHT * known)
        by_source_class = known * images.get_class_logits(self.source_class_count).softmax(1)
        probabilities = torch.cat([by_source_class, by_new_class, 1 - known], dim=1)
        for prior in self.prior_concepts:
            is_near = images.embedding.double() @ prior.centre >= prior.min_cosine
            probabilities[is_near & (images.concept == prior.concept)] = (self.columns == prior.class_index).double()
        return ((1 - LABEL_SMOOTHING) * F.normalize(probabilities, p=1) + LABEL_SMOOTHING / len(self.columns)).log()

    def compute_probabilities(self, images: CachedPredictions) -> Tensor:
        """Return the posterior probabilities [N, C]. A corrected image has probability one for its label."""
        covariance = compute_kernel(images, self.corrected[-MAX_TRAINING_CORRECTIONS:], self.kernel_length)
        probabilities = (self.compute_prior(images) + covariance @ self.coefficients).softmax(1)
        indices = images.find_in(self.corrected)
        probabilities[indices >= 0] = self.encode_one_hot(self.labels[indices[indices >= 0]])
        return probabilities

    def _compute_new_class_odds(self, images: CachedPredictions) -> Tensor:
        """Return each new class's odds against "unknown" [N, new classes], from the cosine to its examples' centre."""
        is_example = (self.columns[self.source_class_count : UNKNOWN, None] == self.labels).double()
        sums, counts = is_example @ self.corrected.embedding.double(), is_example.sum(1)
        border = compute_border_cosine(sums.norm(dim=1) / counts.clamp_min(1))
        cosines = images.embedding.double() @ F.normalize(sums).T
        return ((cosines - border) / NEW_CLASS_TEMPERATURE).exp()


def fit_update(
    corrected: CachedPredictions,
    labels: Tensor,
    columns: Tensor,
    source_class_count: int,
    kernel_length: float,
    prior_concepts: tuple[PriorConcept, ...] = (),
) -> Update:
    """Fit the coefficients to the corrected images. The parameters are the fields of `Update`."""
    training = corrected[-MAX_TRAINING_CORRECTIONS:]
    coefficients = torch.zeros(len(training), len(columns), dtype=torch.float64)
    update = Update(corrected, labels, columns, source_class_count, kernel_length, prior_concepts, coefficients)
    if len(training):
        covariance = compute_kernel(training, training, kernel_length)
        targets = update.encode_one_hot(labels[-MAX_TRAINING_CORRECTIONS:])
        coefficients += compute_posterior_mode(covariance, update.compute_prior(training), targets)
    return update


def compute_posterior_mode(covariance: Tensor, prior: Tensor, targets: Tensor) -> Tensor:
    """Solve a = targets - softmax(prior + covariance @ a), where `covariance` is [n, n] and the others are [n, C].

    Each iteration minimises Böhning's quadratic bound on the loss, whose curvature is 1/2, so one inverse suffices.
    """
    inverse = torch.linalg.inv(covariance / 2 + torch.eye(len(covariance), dtype=prior.dtype))
    coefficients = torch.zeros_like(prior)
    for _ in range(_ITERATION_COUNT):
        residual = targets - (prior + covariance @ coefficients).softmax(1)
        coefficients += inverse @ (residual - coefficients)
    return coefficients
