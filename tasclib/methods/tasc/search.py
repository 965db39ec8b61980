"""Stage 1: the greedy search for nouns (Algorithm 1, Eq. 6-9).

A step changes one centre. If the other centres give image n the prediction p_n, with entropy H_n and
log-partition a_n, a candidate with logit c_n takes the share q_n = sigmoid(c_n - a_n) and scales p_n by
1 - q_n. The image's entropy becomes h(q_n) + (1 - q_n) H_n, with h the binary entropy. This is exact,
and needs no softmax over the centres per candidate. A lower bound on the loss, which needs q alone, then rules
out nearly all candidates before their loss is computed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasclib.settings.groups import Search
from tasclib.utils import progress
from tasclib.utils.storage import compute_digest

_EPSILON = 1e-30  # replaces 0 under a logarithm
_MIN_LOGIT_GAP = -60  # between log-partition and logit; e^-60 is negligible
_PARABOLA = 4 * math.log(2)  # h(q) is never below this times q (1 - q)
_SHORTLIST_SIZE = 8  # candidates with the lowest bounds, whose loss is computed first
_MAX_TABLE_SIZE = 250_000_000  # nouns x images, up to which every noun's logits are kept (1 GB)


@dataclass(frozen=True)
class SearchResult:
    """The result of Algorithm 1, T* and r*."""

    kept: list[bool]  # r for each source class
    nouns: list[int]  # rows of the bank that were retained
    history: list[dict[str, float]]  # the loss and the counts of centres after each round


class ActiveCentreStatistics(NamedTuple):
    """The predictions that the active centres give the images, and their loss."""

    p: Tensor  # [N, K]
    entropy: Tensor  # [N]
    log_partition: Tensor  # [N]
    loss: Tensor  # Eq. 6
    slope: Tensor  # [N]: the weight of each image's q in `Slots.compute_lower_bounds`


def _compute_negative_entropy(p: Tensor) -> Tensor:
    return p.clamp_min(_EPSILON).log_().mul_(p).sum(-1)


_latest_table: dict[tuple[int, str, float], tuple[Tensor, Tensor]] = {}


def _get_logit_table(bank: Tensor, images: Tensor, tau: float) -> Tensor:
    """Return every noun's logits [nouns, N]. The latest table is cached, since a sweep's runs share their target."""
    key = id(bank), compute_digest(images.cpu().numpy()), tau
    if key not in _latest_table:
        _latest_table.clear()
        _latest_table[key] = bank @ (images.T / tau), bank  # the reference to `bank` keeps its id unique
    return _latest_table[key][0]


class Slots:
    """The K0 centres [K0, D], their logits for `images` [N, D], and Eq. 6 with one centre replaced from `bank`."""

    def __init__(self, images: Tensor, centres: Tensor, bank: Tensor, config: Search) -> None:
        self.images, self.centres, self.bank, self.config = images, centres, bank, config
        self.logits = images @ centres.T / config.search_tau  # [N, K0]
        self.batch_indices: Tensor | None = None
        self.batch, self.batch_logits = images, self.logits
        self._table: Tensor | None = None
        self._cached_statistics: tuple[bytes, ActiveCentreStatistics] | None = None
        # The table saves work only if nouns are sampled more than once.
        self._uses_table = (
            len(images) <= config.search_images
            and len(bank) * len(images) <= _MAX_TABLE_SIZE
            and config.rounds * config.K0 * config.candidates > 2 * len(bank)
        )

    def sample_images(self, rng: np.random.Generator) -> None:
        """Sample the next step's batch, if there are more images than `search_images`."""
        if len(self.images) > self.config.search_images:
            indices = np.sort(rng.choice(len(self.images), self.config.search_images, replace=False, shuffle=False))
            self.batch_indices = torch.from_numpy(indices).to(self.images.device, non_blocking=True)
            self.batch = self.images.index_select(0, self.batch_indices)
            self.batch_logits = self.logits.index_select(0, self.batch_indices)
            self._cached_statistics = None

    def set_centre(self, slot: int, noun: int) -> None:
        """Put row `noun` of the bank in a slot."""
        self.centres[slot] = self.bank[noun]
        self.logits[:, slot] = self.images @ self.bank[noun] / self.config.search_tau
        self._cached_statistics = None

    def _select_active_logits(self, active: np.ndarray) -> Tensor:
        columns = torch.from_numpy(active.nonzero()[0]).to(self.logits.device, non_blocking=True)
        return self.batch_logits.gather(1, columns.expand(len(self.batch), -1))

    def compute_statistics(self, active: np.ndarray) -> ActiveCentreStatistics:
        """Compute the statistics of the centres in the mask `active` [K0].

        They are summed anew, since subtracting a dominant centre would lose precision. Consecutive discarded slots
        have the same active centres, so the last result is cached.
        """
        if self._cached_statistics is None or self._cached_statistics[0] != active.tobytes():
            logits = self._select_active_logits(active)
            max_logit = logits.amax(1, keepdim=True)
            p = logits.sub_(max_logit).softmax(1)
            log_sum = -p.amax(1).log_()  # the largest shifted logit is 0
            entropy = log_sum - logits.mul_(p).sum(1)
            mean = p.mean(0)
            weighted_log = self.config.lambda_div * mean.clamp_min(_EPSILON).log_()
            loss = entropy.mean() + mean @ weighted_log
            slope = _PARABOLA - entropy - p @ weighted_log
            self._cached_statistics = (
                active.tobytes(),
                ActiveCentreStatistics(p, entropy, log_sum + max_logit[:, 0], loss, slope),
            )
        return self._cached_statistics[1]

    def _compute_noun_logits(self, nouns: Tensor) -> Tensor:
        if not self._uses_table:
            return self.bank.index_select(0, nouns).div_(self.config.search_tau) @ self.batch.T
        if self._table is None:
            self._table = _get_logit_table(self.bank, self.images, self.config.search_tau)
        return self._table.index_select(0, nouns)

    def compute_losses(self, statistics: ActiveCentreStatistics, excess: Tensor) -> Tensor:
        """Compute Eq. 6 [C] with each candidate added. `excess` [C, N] is its logits minus the log-partition."""
        gap = excess.neg().clamp_min_(_MIN_LOGIT_GAP)
        image_count = gap.shape[1]
        remainder = gap.sigmoid()  # 1 - q
        mean_prediction = (remainder @ statistics.p).div_(image_count)
        entropy = remainder @ statistics.entropy
        share = 1 - remainder
        entropy += gap.mul_(share).sub_(remainder.log_()).sum(1)  # h(q) = q gap - ln(1 - q)
        return entropy / image_count + self.config.lambda_div * _compute_negative_entropy(
            torch.column_stack([mean_prediction, share.mean(1)])
        )

    def compute_lower_bounds(self, statistics: ActiveCentreStatistics, excess: Tensor) -> Tensor:
        """Compute a lower bound [C] of `compute_losses`, with no logarithm and no product over the centres.

        h(q) is bounded by a parabola. The entropy of the new mean prediction is bounded by its cross-entropy to
        the old one, rescaled to make room for the candidate's mean share m. That adds h(m) to a term linear in q.
        """
        share = excess.sigmoid()  # q
        linear = share @ statistics.slope
        squares = torch.linalg.vector_norm(share, dim=1).square_()
        mass = share.mean(1)
        diversity = _compute_negative_entropy(torch.column_stack([mass, 1 - mass]))  # -h(m)
        return statistics.loss + (linear - _PARABOLA * squares) / share.shape[1] + self.config.lambda_div * diversity

    def compare(self, active: np.ndarray, slot: int, nouns: Tensor | None) -> tuple[int, float, float]:
        """Evaluate Eq. 8-9 for one slot, beside the centres in the mask `active` [K0].

        `nouns` [C] are the candidates' rows of the bank, or None for the slot's current centre. Returns the best
        candidate's index, the loss with it, and the loss without it.
        """
        statistics = self.compute_statistics(active)
        logits = self.batch_logits[:, slot].clone()[None] if nouns is None else self._compute_noun_logits(nouns)
        excess = logits.sub_(statistics.log_partition)  # [C, N]
        bounds, order = self.compute_lower_bounds(statistics, excess).sort(stable=True)
        losses = self.compute_losses(statistics, excess.index_select(0, order[:_SHORTLIST_SIZE]))
        contender_count = int((bounds < losses.min()).sum())
        if contender_count > _SHORTLIST_SIZE:
            losses = torch.cat(
                [
                    losses,
                    self.compute_losses(statistics, excess.index_select(0, order[_SHORTLIST_SIZE:contender_count])),
                ]
            )
        min_loss, best = losses.min(0)
        index, loss_with, loss_without = torch.stack([order[best], min_loss, statistics.loss]).tolist()
        return int(index), loss_with, loss_without

    def compute_class_entropy(self, active: np.ndarray, slot: int) -> float:
        """Compute the entropy of a class name over the hard clusters' prototypes, for the gamma_ent test."""
        logits = self._select_active_logits(active)
        clusters = logits.max(1).indices
        sums = self.batch.new_zeros(logits.shape[1], self.batch.shape[1]).index_add_(0, clusters, self.batch)
        norms = sums.norm(dim=1)
        name_logits = (sums @ self.centres[slot] / norms / self.config.search_tau).masked_fill_(norms == 0, -torch.inf)
        entropy, prototype_count = torch.stack(
            [-_compute_negative_entropy(name_logits.softmax(0)), (norms > 0).sum()]
        ).tolist()
        return entropy / math.log(max(prototype_count, 2)) if self.config.normalise_entropy else entropy


@torch.inference_mode()
def run_greedy_search(
    images: Tensor,
    class_embeddings: Tensor,
    bank: Tensor,
    config: Search,
    slots_type: type[Slots] = Slots,
    *,
    seed: int = 0,
) -> SearchResult:
    """Select centres for the images among the class names and the nouns (Algorithm 1).

    Parameters
    ----------
    images : unit embeddings of the target [N, D].
    class_embeddings : unit embeddings of the source's class names [S, D].
    bank : unit embeddings of all nouns [nouns, D].
    config : the search's parameters. `K0` is at least S.
    slots_type : `Slots`, or a subclass that computes Eq. 6 in another way.
    seed : seeds the candidates and the batches of images.
    """
    rng = np.random.default_rng(seed)
    class_count, K0 = len(class_embeddings), config.K0  # the first `class_count` slots hold the source's names
    nouns = rng.integers(len(bank), size=K0)  # each slot's best noun so far
    active = np.ones(K0, dtype=bool)  # r
    slots = slots_type(images, torch.cat([class_embeddings, bank[nouns[class_count:].tolist()]]), bank, config)  # Eq. 7
    installed_nouns = nouns.copy()  # the nouns whose logits `slots` holds
    history = []

    def normalize_loss(loss: float, centre_count: int) -> float:
        return loss / math.log(max(centre_count, 2)) if config.normalise_loss else loss

    with progress.create_progress_bar("Searching", config.rounds * K0) as progress_bar:
        for round_index in range(config.rounds):
            is_warm_up = round_index < config.warm_rounds
            sampled_nouns = np.column_stack([nouns, rng.integers(len(bank), size=(K0, config.candidates))])
            candidates = torch.from_numpy(sampled_nouns).to(bank.device)
            for slot in range(K0):
                progress_bar.update()
                active[slot] = True
                K = int(active.sum())
                if K == 1 or (slot < class_count and is_warm_up):
                    continue
                slots.sample_images(rng)
                if slot < class_count and slots.compute_class_entropy(active, slot) < config.gamma_ent:
                    continue
                active[slot] = False
                best, loss_with, loss_without = slots.compare(
                    active, slot, None if slot < class_count else candidates[slot]
                )
                active[slot] = is_warm_up or normalize_loss(loss_with, K) < normalize_loss(loss_without, K - 1)
                nouns[slot] = sampled_nouns[slot, best]
                if active[slot] and nouns[slot] != installed_nouns[slot]:
                    installed_nouns[slot] = nouns[slot]
                    slots.set_centre(slot, int(nouns[slot]))
            slots.sample_images(rng)
            K, retained_count = int(active.sum()), int(active[:class_count].sum())
            loss = normalize_loss(float(slots.compute_statistics(active).loss), K)
            history.append(
                {
                    "round": round_index + 1,
                    "loss": loss,
                    "K": K,
                    "source classes": retained_count,
                    "nouns": K - retained_count,
                }
            )
    return SearchResult(active[:class_count].tolist(), nouns[class_count:][active[class_count:]].tolist(), history)
