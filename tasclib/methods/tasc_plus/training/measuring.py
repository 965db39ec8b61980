"""Episodes reduced to the inputs of the weights, so that those can be fitted and tested many times at little cost."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tasclib.methods.tasc_plus import choice
from tasclib.methods.tasc_plus.comparison import ImageComparison, compare_images, fit_comparison
from tasclib.methods.tasc_plus.constants import CONSTANTS
from tasclib.methods.tasc_plus.training.episodes import (
    Episode,
    sample_random_episode,
    sample_restyled_episode,
    sample_standard_episode,
)
from tasclib.methods.tasc_plus.training.image_sets import ImageSet

EPISODE_COUNTS = {
    sample_standard_episode: 16,
    sample_random_episode: 60,
    sample_restyled_episode: 8,
}  # for each set and encoder
_RETAINED_KEYS = (*CONSTANTS, "name_accuracy", "source_sizes", "match_confidence")


@dataclass(frozen=True, repr=False)
class MeasuredEpisode:
    """The anchors' comparison, without any tensor of the embeddings' width."""

    image_set: str
    encoder: str
    state: dict[str, Tensor]
    anchors: ImageComparison
    truth: Tensor  # [A], as in `Episode`

    @property
    def known(self) -> Tensor:
        """A mask [A] of the anchors that are of a source class."""
        return self.truth < len(self.state["source_sizes"])


def measure_episode(episode: Episode) -> MeasuredEpisode:
    """Run the stages of the fit that use no weights."""
    state = fit_comparison(episode.problem)
    anchors = compare_images(state, state["images"])
    rows = (state["images"] @ episode.problem.target.T).argmax(1)
    reduced_state = {name: state[name] for name in _RETAINED_KEYS} | choice.fit_class_priors(state, anchors)
    return MeasuredEpisode(
        episode.image_set,
        episode.encoder,
        reduced_state,
        anchors._replace(smoothed=torch.empty(0)),
        episode.truth[rows],
    )


def sample_training_episodes(image_set: ImageSet, share: float = 1.0) -> list[MeasuredEpisode]:
    """Sample and measure the episodes of an image set. `share` scales the number of each kind."""
    return [
        measure_episode(sample_episode(image_set, episode_index))
        for sample_episode, episode_count in EPISODE_COUNTS.items()
        for episode_index in range(math.ceil(share * episode_count))
    ]
