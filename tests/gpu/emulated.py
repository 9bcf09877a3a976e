"""Compiles a function for a GPU, runs it in the emulator, and compares it with eager."""

import copy

import torch
from gpu_models import run_with_reports
from torch.utils import _pytree as pytree

import mlirpipe

LIMITS = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def randn(*shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 2**31))
    return values.to(dtype) if dtype.is_floating_point else (values * 20).to(dtype)


def widened(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def assert_matches(actual, model, args, limit=None):
    """No element is further from eager in f64 than a few roundings of the largest would put it."""
    with torch.no_grad():
        exact = widened(model)(*map(widened, args))
    for ours, truth in zip(pytree.tree_leaves(actual), pytree.tree_leaves(exact), strict=True):
        if not ours.is_floating_point():
            assert torch.equal(ours, truth)
            continue
        scale = truth.nan_to_num(0, 0, 0).abs().max().item()
        tolerance = 2 * (limit or LIMITS[ours.dtype]) * scale
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=tolerance, equal_nan=True)


def check(model, *args, arch="sm_80", limit=None, **options):
    """Returns the compiled model and a report for each step. Every kernel is also assembled."""
    compiled = mlirpipe.compile(model, args, target=arch, emulate=True, fallback=False, **options)
    actual, steps = run_with_reports(compiled, args)
    assert_matches(actual, model, args, limit)
    assert steps
    assert not any(step.spill_bytes for step in steps)
    return compiled, steps
