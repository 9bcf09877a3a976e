"""Compares compiled programs with eager PyTorch."""

import copy
import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import torch

import mlirpipe
from mlirpipe.runtime.program.arguments import Arguments


@contextmanager
def poisoned():
    """New tensors start as NaN or the greatest integer, so an element left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def fenced(tensor):
    """A copy that ends at a page which cannot be touched, so that reading past it is a crash."""
    if not tensor.numel():
        return tensor
    usable = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + usable)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    last = memory[usable - tensor.nbytes : usable]
    return last.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@contextmanager
def fenced_results():
    """Kernels then write their results to poisoned memory that ends at a fence."""

    def empty_strided(shape, strides, **options):
        memory = fenced(torch.empty(math.prod(shape), **options))
        return memory.as_strided(shape, strides)

    with poisoned(), mock.patch.object(torch, "empty_strided", empty_strided):
        yield


def tensors_in(value):
    return Arguments.of((value,), {}).tensors


def assert_same(actual, expected, **tolerances):
    """The same classes around tensors that are close; NaN equals NaN."""
    assert Arguments.of((actual,), {}).structure == Arguments.of((expected,), {}).structure
    torch.testing.assert_close(
        tensors_in(actual), tensors_in(expected), equal_nan=True, **tolerances
    )


def assert_near(actual, expected, limit=1e-4):
    """Each tensor is within a relative L2 error of `limit`."""
    for left, right in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert (left.shape, left.dtype) == (right.shape, right.dtype)
        assert (left.double() - right.double()).norm() <= limit * right.double().norm()


def check(model, *args, fallback=False, options=None, **tolerances):
    """Compile, run and compare. By default nothing may fall back."""
    compiled = mlirpipe.compile(model, args, fallback=fallback, **(options or {}))
    assert not [op for op in compiled.summary.fallbacks if op.reason.startswith("compiler fault")]
    with poisoned():
        actual = compiled(*copy.deepcopy(args))
    with torch.no_grad():
        assert_same(actual, model(*copy.deepcopy(args)), **tolerances)
    return compiled
