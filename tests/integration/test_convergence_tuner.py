"""The search of benchmarks/convergence.py, on made-up outcomes."""

import importlib
import math

import pytest

from tests.support.paths import ROOT

pytest.importorskip("matplotlib")


@pytest.fixture
def tuned(monkeypatch):
    """From an outcome(half decades above the first lr, decays, seed) of (steps, error), to what is chosen."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    convergence = importlib.import_module("convergence")

    def place(lr):
        return round(2 * math.log10(lr / convergence.OPTIMIZERS["Adam"][1]))

    def choose(outcome):
        def run(case, name, lr, decay, seed, limit):
            steps, error = outcome(place(lr), decay < 1, convergence.TUNING_SEEDS.index(seed))
            return convergence.Run(steps if steps <= limit else math.inf, error, [error])

        monkeypatch.setattr(convergence, "run", run)
        lr, decay = convergence.tune(None, "Adam")
        return place(lr), decay < 1

    return choose


def test_a_lucky_seed_does_not_choose(tuned):
    def outcome(place, decays, seed):
        if decays:
            return 300 + 40 * abs(place - 1), 1e-6
        return (100, 1e-6) if seed == 0 else (math.inf, 1e-4)

    assert tuned(outcome) == (1, True)


def test_a_near_miss_at_a_constant_lr_does_not_hide_larger_decaying_ones(tuned):
    def outcome(place, decays, seed):
        if not decays:
            return math.inf, 2e-6 * 10 ** abs(place)
        return (300, 1e-6) if place == 4 else (math.inf, 1e-5 * 10 ** abs(place - 4))

    assert tuned(outcome) == (4, True)


def test_it_goes_down_past_rates_that_diverge(tuned):
    def outcome(place, decays, seed):
        return (math.inf, math.inf) if place > -5 else (-20 * place + decays, 1e-6)

    assert tuned(outcome) == (-5, False)


def test_of_two_decaying_rates_that_nearly_tie_the_larger_is_taken(tuned):
    def outcome(place, decays, seed):
        return ({0: 330, 1: 340}.get(place, math.inf) if decays else math.inf), 1e-6

    assert tuned(outcome) == (1, True)
