"""Draws shapes, dtypes and knob values for each mapping. The emulator must find no fault."""

import random

import pytest
from gpu_models import run_with_reports
from random_kernels import DRAWS, FAMILIES, assert_matches, choose_at_random
from slow_cases import slow_after

import mlirpipe


@pytest.mark.parametrize("seed", slow_after(1, range(DRAWS)))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_feasible_schedule_is_right(family, seed, monkeypatch):
    rng = random.Random(f"{family.__name__} {seed}")
    choose_at_random(monkeypatch, rng)
    model, args = family(rng)
    arch = rng.choice(("sm_80", "sm_86", "sm_90", "sm_120"))
    print(arch, [(arg.shape, arg.dtype) for arg in args])
    compiled = mlirpipe.compile(model, args, target=arch, emulate=True, fallback=False)
    assert_matches(run_with_reports(compiled, args)[0], model, args)
