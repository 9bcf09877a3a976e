"""`import_model` gives the linalg that `compile` builds."""

import copy

import pytest
import torch
from eager import assert_same, poisoned

import mlirpipe


def scan(x, _rows, _places):
    return x.cumsum(0)


def scatter(x, rows, places):
    return x.index_add(0, places, rows)


def cache_update(cache, rows, places):
    cache.index_copy_(0, places, rows)
    return cache.sum(1)


def whole_update(total, rows, _places):
    total.add_(rows[0])
    return rows * 2


def returned_update(cache, rows, places):
    return cache.index_copy_(0, places, rows)


def operands():
    return torch.randn(301, 7), torch.randn(150, 7), torch.randperm(301)[:150]


def structures(compiled):
    return sorted(kernel._use.source.key for kernel in compiled.kernels)


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (scan, "cpu"),
        (scatter, "cpu"),
        (cache_update, "cpu"),
        (whole_update, "cpu"),
        (scan, "sm_80"),
    ],
)
def test_the_kernels_are_the_same(function, target):
    args, options = operands(), {"target": target, "emulate": target != "cpu"}
    module = mlirpipe.import_model(function, args, target=target)
    assert ("mlirpipe.updates" in str(module)) == function.__name__.endswith("update")
    direct = mlirpipe.compile(function, args, fallback=False, **options)
    assert structures(mlirpipe.compile(module, args, **options)) == structures(direct)


@pytest.mark.parametrize("function", [cache_update, returned_update])
def test_the_module_updates_its_argument_as_eager_does(function):
    args = operands()
    compiled, expected = (
        mlirpipe.compile(mlirpipe.import_model(function, args)),
        copy.deepcopy(args),
    )
    with poisoned():
        result, written = compiled(*args)
    assert_same([result, written, args[0]], [function(*expected), expected[0], expected[0]])


def test_exact_is_in_the_module():
    args = operands()
    assert "mlirpipe.exact" not in str(mlirpipe.import_model(scan, args))
    assert "mlirpipe.exact" in str(mlirpipe.import_model(scan, args, exact=True))
