"""Results that share an argument's memory, in hand-written linalg and from models."""

import pytest
import torch
from eager import assert_same, poisoned

import mlirpipe
from mlirpipe.errors import InputError


def write_then_read(cache, new, at):
    cache.index_copy_(1, at, new * 2)
    return cache.sum(1)


def read_old_and_new(cache, new, at):
    old = cache.clone()
    cache.index_copy_(1, at, new)
    return (old - cache).softmax(-1)


def two_writes_and_a_look_between(cache, new, at):
    cache[:, 1 : 1 + new.shape[1]] = new
    between = cache.clone()
    cache[:, at] = -new
    return between


def moves_its_own_rows(cache, new, at):
    cache[:, at] = cache[:, : at.shape[0]] + 1
    return new + 1


def elements(cache, new, at):
    cache.scatter_(1, at[None, :, None].expand(new.shape), new)
    return new + 1


def swaps(cache, new, at):
    head = cache[:, : at.shape[0]].clone()
    cache.index_copy_(1, at, new)
    new.copy_(head)
    return head + 1


def a_view_sees_the_write(cache, new, at):
    view = cache[:, ::2]
    cache.index_copy_(1, at, new)
    return view * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        a_view_sees_the_write,
        write_then_read,
        read_old_and_new,
        two_writes_and_a_look_between,
        moves_its_own_rows,
        elements,
        swaps,
    ],
)
def test_matches_eager(function, dynamic):
    compiled = None
    for length, count, width in [(40, 3, 20), (9, 5, 70), (30, 1, 3)] if dynamic else [(40, 3, 20)]:
        args = (
            torch.randn(2, length, width),
            torch.randn(2, count, width),
            torch.randperm(length)[:count],
        )
        expected = [arg.clone() for arg in args]
        compiled = compiled or mlirpipe.compile(
            function, args, dynamic_shapes=dynamic, fallback=False
        )
        with poisoned():
            assert_same(
                (compiled(*args), list(args)), (function(*expected), expected), atol=1e-5, rtol=1e-5
            )


def test_an_update_touches_only_what_it_writes_and_needs_one_trace(monkeypatch):
    monkeypatch.delattr("mlirpipe.import_.capture.exported.decompose")

    def write(cache, new, at):
        cache.index_copy_(0, at, new)

    args = torch.zeros(10_000, 64), torch.ones(1, 64), torch.tensor([7])
    compiled = mlirpipe.compile(write, args, fallback=False)
    large = [kernel.name for kernel in compiled.kernels if kernel.bytes >= args[0].nbytes]
    assert large == ["update_0"]
    assert "memcpy" not in compiled.kernels[-1].ir("llvm")
    compiled(*args)
    assert args[0].sum() == args[0][7].sum() == 64


SWAP = """
func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>)
    -> (tensor<?xf32> {mlirpipe.updates = 0}, tensor<?xf32> {mlirpipe.updates = 1}) {
  %sum = linalg.add ins(%a, %b : tensor<?xf32>, tensor<?xf32>) outs(%a : tensor<?xf32>)
      -> tensor<?xf32>
  return %sum, %a : tensor<?xf32>, tensor<?xf32>
}
"""


def test_a_result_may_be_the_old_value_of_another(tmp_path):
    (path := tmp_path / "swap.mlir").write_text(SWAP)
    compiled = mlirpipe.compile(path)
    for length in (1, 100):
        a, b = torch.randn(length), torch.randn(length)
        expected = a + b, a.clone()
        compiled(a, b)
        assert_same((a, b), expected)
    with pytest.raises(InputError, match=r"must have the shape \[s0\], where s0 = 2"):
        compiled(torch.ones(2), torch.ones(3))
