"""Compiles a function for a GPU, runs it in the emulator, and compares it with eager."""

from gpu_models import run_with_reports
from random_kernels import assert_matches

import mlirpipe


def check(model, *args, arch="sm_80", limit=None, **options):
    """Returns the compiled model and a report for each step. Every kernel is also assembled."""
    compiled = mlirpipe.compile(model, args, target=arch, emulate=True, fallback=False, **options)
    actual, steps = run_with_reports(compiled, args)
    assert_matches(actual, model, args, limit)
    assert steps
    assert not any(step.spill_bytes or step.is_serialized for step in steps)
    return compiled, steps
