"""What a call does with no Python: finding its program, views, branches and loops."""

import dataclasses
import gc
import sys
import weakref

import pytest
import torch
import transformers as hf
from eager import assert_same, check, poisoned, tensors_in

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.runtime.program.program import CONTROL_FLOW, CallOp
from mlirpipe.runtime.torch import adapter


def python_functions(call):
    """The names of mlirpipe's that run during `call`."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("mlirpipe"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@dataclasses.dataclass
class Options:
    bias: torch.Tensor
    scale: float
    names: list


def test_a_repeated_call_is_taken_apart_in_native_code():
    def model(x, *, options, more):
        return x * options.scale + options.bias, more["a"][1] * len(options.names[0])

    def kwargs(scale=0.0, name="ab", key="a"):
        return {
            "more": {key: (1000, -x), "a": (1000, -x)},
            "options": Options(x + 1, scale, [name]),
        }

    x = torch.randn(5)
    compiled = mlirpipe.compile(model, (x,), kwargs())
    compiled(x, **kwargs())
    fresh = kwargs(float("0"), "".join("ab"))
    assert python_functions(lambda: compiled(x, **fresh)) == []
    for other in (kwargs(-0.0), kwargs(2), kwargs(name="abc"), kwargs(key="b"), kwargs()):
        assert_same(compiled(x, **other), model(x, **other))
    assert compiled._compiles == 5


def test_a_decoding_step_over_a_static_cache_is_one_native_call():
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, vocab_size=61, **sizes)).eval()
    caches = [hf.StaticCache(model.config, max_cache_len=200) for _ in range(2)]

    def step(ids, cache):
        return model(ids, past_key_values=cache).logits

    with torch.no_grad():
        for cache in caches:
            step(torch.tensor([[3, 1, 4]]), cache)
        compiled = mlirpipe.compile(step, (torch.tensor([[1]]), caches[0]), fallback=False)
        for ids in torch.randint(61, (3, 1, 1)):
            assert_same(compiled(ids, caches[0]), step(ids, caches[1]), atol=1e-5, rtol=1e-4)
    assert len(compiled._first.program.plans) == 2
    asked = python_functions(lambda: compiled(ids, caches[0]))
    assert set(asked) <= {"thread_count", "avoid_dead_pool"}


VIEWS = {
    "slices": lambda y: (y[1:, ::2], y[:, 1], y[..., -2:], y),
    "parts": lambda y: (*y.split(2, 1), *y.unbind(2)),
    "reshaped": lambda y: (y.mT.unsqueeze(1), y[:, 1:].flatten(1), y.permute(1, 0, 2)[1].t()),
    "expanded": lambda y: (y[:, :1].expand(-1, 3, -1), y[0, 0].expand(2, 2, -1)),
    "whole": lambda y: y.permute(2, 0, 1).flatten(1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_views_need_no_pytorch(name, dynamic):
    def model(x):
        return VIEWS[name](x.exp()), VIEWS[name](x)

    sizes = ({0: torch.export.Dim("rows", min=3)},) if dynamic else None
    compiled = mlirpipe.compile(model, (torch.randn(4, 6, 3),), dynamic_shapes=sizes)
    assert not [item for item in compiled._first.program.instructions if isinstance(item, CallOp)]
    for rows in (4, 7) if dynamic else (4,):
        x = torch.randn(rows + 1, 6, 3)[1:]
        actual, expected = tensors_in(compiled(x)), tensors_in(model(x))
        assert_same(actual, expected, check_stride=True)
        assert [y.storage_offset() for y in actual] == [y.storage_offset() for y in expected]
        assert actual[-1].untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


def nested_loops(x, n):
    def inner(y):
        return torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2 + 1,), (y.abs(),))[0]

    def body(i, a, b):
        return i + 1, b.clone(), torch.cond(i % 2 == 0, inner, lambda y: (y.t() * 0.01).t(), (a,))

    return torch.while_loop(lambda i, a, b: i < n, body, (n * 0, x, x + 1))[1:]


def counted_loop(x, n):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + i), (0, x))[1][1:] + n


def branch_on_a_size(x, n):
    return torch.cond(x.shape[0] > 4, lambda: x.sin() + n, lambda: x.cos(), ())


def fallback_in_a_loop(x, n):
    body = lambda i, y: (i + 1, torch.special.i0e(y) + 1)  # noqa: E731
    return torch.while_loop(lambda i, y: i < n, body, (n * 0, x))[1]


@pytest.mark.parametrize(
    "model", [nested_loops, counted_loop, branch_on_a_size, fallback_in_a_loop]
)
def test_branches_and_loops(model):
    options = {"dynamic_shapes": ({0: torch.export.Dim("rows", min=2)}, None)}
    falls_back = model in (counted_loop, fallback_in_a_loop)
    compiled = check(
        model, torch.randn(5, 4), torch.tensor(2), fallback=falls_back, options=options
    )
    assert not {record.op for record in compiled.summary.fallbacks} & set(CONTROL_FLOW)
    for rows, count in ((3, 0), (9, 5), (2, 1)):
        args = torch.randn(rows, 4), torch.tensor(count)
        with poisoned():
            assert_same(compiled(*args), model(*args))
    assert falls_back or python_functions(lambda: compiled(*args)) == []


def test_calls_keep_no_references():
    def model(x, ids):
        return torch.special.i0e(x[ids]) + 1, x.t()

    x, ids = torch.randn(4, 3), torch.tensor([1, 2])
    compiled, freed = mlirpipe.compile(model, (x, ids)), []
    for shift in (0, 0, 9, 0):
        args = x.clone(), ids + shift
        try:
            freed += map(weakref.ref, (*args, *compiled(*args)))
        except IndexError:
            freed += map(weakref.ref, args)
    del args
    gc.collect()
    assert len(freed) == 14 and not any(reference() is not None for reference in freed)


def test_a_size_is_read_from_a_tensor_of_higher_rank_than_any_that_a_kernel_has():
    def model(x):
        return x.nonzero(as_tuple=True)

    compiled = mlirpipe.compile(model, (torch.tensor(2.0),))
    for x in map(torch.tensor, (2.0, 0.0, -1.0)):
        assert_same(compiled(x), model(x))


def test_a_torch_with_no_dlpack_api(monkeypatch):
    def model(x):
        return torch.special.i0e(x.add_(1)) * 2, x.t()

    monkeypatch.setattr(adapter, "_reading_through_dlpack", dict)
    monkeypatch.setattr(variants, "TORCH", adapter.TorchAdapter())
    compiled = check(model, torch.randn(4, 3), fallback=True)
    x = torch.randn(4, 3)
    assert_same(compiled(x.clone()), model(x))
