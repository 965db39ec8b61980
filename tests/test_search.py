import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st

from tasclib import Config
from tasclib.bench.plain import PlainSlots
from tasclib.methods.tasc import find_centres, search
from tasclib.methods.tasc.search import Slots, run_greedy_search


def make_search_inputs(seed, images=60):
    bank = make_unit_vectors(50, 12, seed=seed).double()
    noise = make_unit_vectors(images, 12, seed=seed + 1).double()
    return F.normalize(bank[torch.arange(images) % 6] + 0.7 * noise), bank[[0, 1, 20]], bank[2:]


def compute_entropy(p):
    return -torch.xlogy(p, p).sum(-1)


def run_plain_search(images, classes, bank, config):
    """Written from the paper, one candidate at a time, with the same random draws."""
    rng, class_count = np.random.default_rng(config.seed), len(classes)
    nouns, r = rng.integers(len(bank), size=config.K0), [True] * config.K0

    def get_centres(slot, is_active, noun=None):
        noun_indices = [noun if i == slot and noun is not None else nouns[i] for i in range(config.K0)]
        vectors = [classes[i] if i < class_count else bank[noun_indices[i]] for i in range(config.K0)]
        return torch.stack([vector for i, vector in enumerate(vectors) if (is_active if i == slot else r[i])])

    def compute_loss(vectors):
        p = (images @ vectors.T / config.search_tau).softmax(1)
        value = float(compute_entropy(p).mean() - config.lambda_div * compute_entropy(p.mean(0)))
        return value / math.log(max(len(vectors), 2)) if config.normalise_loss else value

    for round_index in range(config.rounds):
        candidates = rng.integers(len(bank), size=(config.K0, config.candidates))
        for i in range(config.K0):
            if len(get_centres(i, True)) == 1:
                continue
            if i < class_count:
                nearest = (images @ get_centres(i, True).T).argmax(1)
                means = F.normalize(torch.stack([images[nearest == k].mean(0) for k in nearest.unique()]))
                class_entropy = compute_entropy((means @ classes[i] / config.search_tau).softmax(0))
                if class_entropy / (math.log(max(len(means), 2)) if config.normalise_entropy else 1) < config.gamma_ent:
                    r[i] = True
                    continue
            else:
                nouns[i] = min([nouns[i], *candidates[i]], key=lambda noun: compute_loss(get_centres(i, True, noun)))  # noqa: B023
            r[i] = round_index < config.warm_rounds or compute_loss(get_centres(i, True)) < compute_loss(
                get_centres(i, False)
            )
    return r[:class_count], [nouns[i] for i in range(class_count, config.K0) if r[i]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("printed", [False, True])
@pytest.mark.parametrize("gamma_ent", [0.0, 0.3])
def test_same_decisions_as_a_plain_algorithm_1(seed, printed, gamma_ent):
    config = Config(K0=9, candidates=8, rounds=4, search_tau=0.1, seed=seed, gamma_ent=gamma_ent, warm_rounds=1)
    config = config.replace(warm_rounds=0, normalise_loss=False, normalise_entropy=False) if printed else config
    result = run_greedy_search(*make_search_inputs(seed), config, seed=seed)
    assert (result.kept, result.nouns) == run_plain_search(*make_search_inputs(seed), config)


def test_same_decisions_on_real_embeddings_with_sampled_images(task):
    problem, config = task.problem, Config(K0=30, rounds=3, warm_rounds=1, candidates=20, search_images=200)
    inputs = [part.double() for part in (problem.target, problem.vocabulary.embed(problem.classes))]
    inputs.append(problem.vocabulary.bank[::20].double())
    fast, plain = (run_greedy_search(*inputs, config, slots_type) for slots_type in (Slots, PlainSlots))
    assert (fast.kept, fast.nouns) == (plain.kept, plain.nouns)


@given(st.integers(0, 1000), st.sampled_from([0.001, 0.01, 0.1]), st.floats(0, 2), st.integers(1, 5))
def test_incremental_loss_is_eq_6_even_when_one_centre_dominates(seed, tau, weight, others):
    images, _, bank = (part.float() for part in make_search_inputs(seed))
    config, active = Config(search_tau=tau, lambda_div=weight), np.arange(6) < others
    fast, plain = (
        slots_type(images, bank[:6], bank, config).compare(active, 5, torch.arange(30))
        for slots_type in (Slots, PlainSlots)
    )
    assert fast[1:] == pytest.approx(plain[1:], abs=2e-4)


@given(st.integers(0, 1000), st.sampled_from([0.001, 0.01, 0.1, 1.0]), st.floats(0, 3), st.integers(1, 5))
def test_the_bound_is_below_every_loss_so_the_best_noun_is_never_ruled_out(seed, tau, weight, count):
    images, _, bank = make_search_inputs(seed)
    slots, active = Slots(images, bank[:6], bank, Config(search_tau=tau, lambda_div=weight)), np.arange(6) < count
    others = slots.compute_statistics(active)
    excess = bank @ images.T / tau - others.log_partition
    losses = slots.compute_losses(others, excess)
    assert (slots.compute_lower_bounds(others, excess) <= losses + 1e-9).all()
    best, min_loss, _ = slots.compare(active, 5, torch.arange(len(bank)))
    assert min_loss == pytest.approx(float(losses.min()), abs=1e-9) == float(losses[best])


def test_logit_table_is_reused_only_for_the_same_bank_images_and_temperature():
    images, _, bank = make_search_inputs(0)
    table = search._get_logit_table(bank, images, 0.1)
    assert search._get_logit_table(bank, images.clone(), 0.1) is table
    for other_bank, other_images, tau in ((bank, images, 0.2), (bank, -images, 0.2), (-bank, -images, 0.2)):
        expected = other_bank @ other_images.T / tau
        torch.testing.assert_close(search._get_logit_table(other_bank, other_images, tau), expected)


def test_the_last_centre_is_never_discarded():
    images, classes, bank = make_search_inputs(0)
    result = run_greedy_search(
        images, classes[:1], bank, Config(K0=3, lambda_div=0, gamma_ent=0, warm_rounds=0, search_tau=1)
    )
    assert sum(result.kept) + len(result.nouns) == 1


@pytest.mark.slow
def test_search_keeps_the_shared_classes_and_is_keyed_by_its_settings(task):
    result = find_centres(task.problem, Config())
    assert set(task.names[:10]) <= set(result.kept)
    assert find_centres(task.problem, Config(seed=1)).nouns != result.nouns
