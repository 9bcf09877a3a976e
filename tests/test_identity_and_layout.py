"""Which weights are the same, and results that depend on strides."""

import pytest
import torch
from eager import assert_same
from test_state import WAYS, fresh_start, module, prepared  # noqa: F401 - a fixture
from torch import nn

import mlirpipe


class Scaled(torch.Tensor):
    """A wrapper with no memory of its own, as a quantised weight is."""

    @staticmethod
    def __new__(cls, numbers):
        return torch.Tensor._make_wrapper_subclass(cls, numbers.shape, dtype=torch.float32)

    def __init__(self, numbers):
        self.numbers = numbers

    def __tensor_flatten__(self):
        return ["numbers"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(inner["numbers"])

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("detach", "clone"):
            return Scaled(op(args[0].numbers))
        return op(*(a.numbers * 0.5 if isinstance(a, cls) else a for a in args), **(kwargs or {}))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("as_parameters", [False, True])
def test_wrapper_weights_of_one_shape_stay_apart(way, as_parameters):
    a, b = (Scaled(torch.randint(9, (3, 3), dtype=torch.int8)) for _ in range(2))
    model, x = module(lambda s, x: (x @ s.a).sin() @ s.b, a=a, b=b), torch.randn(2, 3)
    if as_parameters:
        model.a, model.b = nn.Parameter(a, False), nn.Parameter(b, False)
    assert_same(prepared(way, model, (x,))(x), model(x))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("as_parameters", [False, True])
def test_conjugate_and_negative_views_stay_apart(way, as_parameters):
    z, w, x = torch.tensor([1j, 2 + 1j]), torch.randn(2, 2), torch.randn(2, 2)
    weights = {"a": z, "b": z.conj(), "c": w, "d": w._neg_view()}
    model = module(lambda s, x: (x * s.a + 2 * x * s.b).imag + x @ s.c + 2 * x @ s.d, **weights)
    for name, tensor in weights.items() if as_parameters else ():
        setattr(model, name, nn.Parameter(tensor, False))
    assert_same(prepared(way, model, (x,))(x), model(x))


def test_a_tensor_with_no_name_never_takes_a_weights_name():
    loose, x = torch.randn(2, 2), torch.randn(2, 2)
    weights = {f"tensor{n}": torch.randn(2, 2) for n in range(2)}
    model = module(lambda s, x: x @ loose @ s.tensor0 @ s.tensor1, **weights)
    assert_same(mlirpipe.compile(model, (x,))(x), model(x))


def channels_last():
    return torch.randn(1, 2, 3, 2).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize(
    "change", [lambda x: x.roll(1, 2), lambda x: (x.roll(1, 3) * 2)[:, 1:], lambda x: x.flip(2)]
)
def test_as_strided_sees_eagers_layout(way, change):
    def function(x):
        return change(x).as_strided((5,), (1,)) + 0

    x = channels_last()
    compiled = prepared(way, function, (x,))
    for given in (x, x.contiguous()):
        assert_same(compiled(given), function(given))


@pytest.mark.parametrize("way", WAYS[:2])
def test_strides_that_the_trace_got_wrong_are_not_used(way):
    def function(x):
        rolled = x.roll(1, 2)
        return rolled.as_strided(rolled.shape, rolled.stride()) + 0

    x = channels_last()
    with pytest.raises(mlirpipe.Error, match=r"call contiguous\(\)"):
        prepared(way, function, (x,))(x)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize(
    "view_or_copy",
    [
        lambda x: x.contiguous(),
        lambda x: x.reshape(-1),
        lambda x: x.to(memory_format=torch.contiguous_format),
    ],
)
def test_a_write_after_a_view_or_copy_follows_each_calls_strides(way, of_input, view_or_copy):
    def function(x):
        source = x if of_input else x * 2
        view_or_copy(source).add_(1)
        return source * 1

    inputs = [channels_last(), channels_last().contiguous()]
    for example in inputs:
        compiled = prepared(way, function, (example.clone(),))
        for x in inputs:
            given, expected = x.clone(), x.clone()
            assert_same((compiled(given), given), (function(expected), expected))
