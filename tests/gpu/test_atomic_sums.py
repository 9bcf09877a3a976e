"""An embedding's gradient and other scatters that add, inside a GPU's plan."""

import pytest
import torch
from eager import assert_near, assert_same, poisoned
from torch.export import Dim

import mlirpipe
from mlirpipe.errors import OutOfRangeError

aten = torch.ops.aten
ON_A_GPU = {"target": "sm_80", "emulate": True, "fallback": False}
slow = pytest.mark.slow


def gradient_of_a_table(rows, padding=-1, by_frequency=False):
    def gradient(of_result, indices):
        return aten.embedding_dense_backward(of_result, indices, rows, padding, by_frequency)

    return gradient


def adds_atomically(compiled):
    return any(b"red.global" in code.code for code in kernels_of(compiled))


def kernels_of(compiled):
    return [code for plan in compiled._first.program.plans for code in plan.kernels.values()]


@pytest.mark.parametrize(
    ("dtype", "padding", "by_frequency"),
    [(torch.bfloat16, 2, False), pytest.param(torch.float32, -1, True, marks=slow)],
)
def test_an_embeddings_gradient_at_any_size(dtype, padding, by_frequency):
    def inputs(count):
        indices = torch.randint(0, 7, (2, count)) ** 3
        return torch.randn(2, count, 13).to(dtype), indices

    model, shapes = gradient_of_a_table(300, padding**3, by_frequency), [{1: Dim("count")}] * 2
    compiled = mlirpipe.compile(model, inputs(40), dynamic_shapes=shapes, **ON_A_GPU)
    assert adds_atomically(compiled)
    assert not compiled._first.program.plans[0].weights
    for count in (3, 150):
        of_result, indices = inputs(count)
        of_result[indices == padding**3] = torch.nan
        expected = model(of_result.float(), indices).to(dtype)
        assert_same(compiled(of_result, indices), expected)


def test_deterministic_algorithms_get_no_atomics():
    model, args = gradient_of_a_table(9, 1), (torch.randn(50, 8), torch.randint(0, 9, (50,)))
    earlier = mlirpipe.compile(model, args, **ON_A_GPU)
    with poisoned():
        compiled = mlirpipe.compile(model, args, **ON_A_GPU)
        assert not adds_atomically(compiled)
        assert_same(compiled(*args), model(*args))
        with pytest.warns(UserWarning, match="atomic additions"):
            earlier(*args)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_other_scatters_that_add(dtype):
    def model(x, places, values):
        return (
            x.index_add(0, places, values, alpha=2),
            x.index_put((places - 60,), values, accumulate=True),
            x.scatter_add(0, places[:, None].expand(-1, 3), values),
            x.clone().index_put_((places,), values, accumulate=True),
        )

    args = torch.randn(60, 5).to(dtype), torch.randint(0, 20, (70,)), torch.randn(70, 5).to(dtype)
    compiled, before = mlirpipe.compile(model, args, **ON_A_GPU), args[0].clone()
    assert adds_atomically(compiled)
    assert_near(compiled(*args), model(*args), 2e-3 if dtype == torch.float16 else 1e-6)
    assert torch.equal(args[0], before)
    with pytest.raises(OutOfRangeError):
        compiled(args[0], args[1] + 50, args[2])


@slow
def test_the_cpu_compiles_the_same_linalg():
    model, args = gradient_of_a_table(9, 1), (torch.randn(50, 8), torch.randint(0, 9, (50,)))
    module = mlirpipe.import_model(model, args, target="sm_80")
    assert "mlirpipe.adds" in str(module)
    assert_same(mlirpipe.compile(module)(*args), model(*args))
