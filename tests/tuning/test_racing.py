"""The verdict on a tuned model, from made-up times in which the truth is known."""

import random

import pytest

from mlirpipe.tuning.racing import _beats, _holds_up, _ratio_of_models


def rounds(rng, count, changed, others):
    return [
        {"changed": changed * rng.gauss(1, 0.03), "others": others * rng.gauss(1, 0.03)}
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_small_gain_counts_unless_the_other_kernels_pay_for_it(seed):
    rng = random.Random(seed)
    untuned = rounds(rng, 100, 2.0, 100.0)
    assert _ratio_of_models({"changed"}, untuned, rounds(rng, 100, 1.5, 100.0)) < 1
    assert _ratio_of_models({"changed"}, untuned, rounds(rng, 100, 1.5, 105.0)) > 1
    assert _ratio_of_models({"changed"}, untuned, rounds(rng, 100, 2.2, 95.0)) > 1


def test_a_narrow_lead_needs_many_rounds():
    mine, theirs = [0.95] * 5 + [1.05] * 3, [1.0] * 8
    assert not _beats(mine, theirs)
    assert _beats(mine * 20, theirs * 20)


@pytest.mark.parametrize("seed", range(5))
def test_a_winner_holds_up_through_noise_but_not_through_a_spell_of_losses(seed):
    rng = random.Random(seed)

    def times(*spells):
        return [mean * rng.gauss(1, 0.07) for mean in spells for _ in range(32)]

    assert _holds_up(times(*[0.93] * 8), times(*[1.0] * 8))
    assert _holds_up(times(*[0.9] * 7, 2.7), times(*[1.0] * 7, 3.0)), "a busy spell slows both"
    assert not _holds_up(times(*[100] * 8), times(*[122] * 7, 55))
