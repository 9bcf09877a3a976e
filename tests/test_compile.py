"""`mlirpipe.compile` and the object that it returns."""

import collections
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from eager import assert_same, check, tensors_in
from torch import nn
from torch.export import Dim

import mlirpipe
from mlirpipe.compiler import subgraph_compiler

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    note: str


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def mlp():
    return nn.Sequential(nn.Linear(7, 13), nn.GELU(), nn.Linear(13, 5)).eval()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_nested_inputs_outputs_and_keywords():
    def function(pair, extras, *, scale, bias=None):
        total = (pair.left + extras["right"][0]) * scale + bias
        return {"result": Result(total, "done"), "rest": [None, 3, total.max(0)]}

    args = Pair(torch.randn(3, 4), None), {"right": [torch.randn(4)]}
    compiled = mlirpipe.compile(function, args, {"scale": 2, "bias": torch.randn(3, 1)})
    for scale in (2, 2.5):
        bias = torch.randn(3, 1)
        assert_same(
            compiled(*args, bias=bias, scale=scale), function(*args, scale=scale, bias=bias)
        )


def test_one_tensor_given_twice_makes_two_inputs():
    x, y = torch.randn(2, 5)
    assert_same(mlirpipe.compile(lambda a, b: a - 2 * b, (x, x))(x, y), x - 2 * y)


@pytest.mark.parametrize(
    "function", [lambda x: x, lambda x: None, lambda x: (), lambda x: (x, 1), lambda x: x.t()[1:]]
)
def test_a_graph_with_no_work_is_skipped(function):
    compiled = check(function, torch.randn(3, 4))
    assert compiled.summary.num_delegated_subgraphs == 0
    assert compiled.kernels == []
    assert "0 subgraphs" in str(compiled.summary)


def test_outputs_alias_as_in_eager():
    def function(x):
        doubled = x * 2
        return x[1], doubled, doubled.t(), x.clone(), x.clone(), torch.ones(2)

    x = torch.randn(3, 4)
    compiled = check(function, x)
    row, doubled, transposed, first, second, ones = compiled(x)
    assert row.data_ptr() == x[1].data_ptr()
    assert transposed.data_ptr() == doubled.data_ptr()
    assert len({first.data_ptr(), second.data_ptr(), x.data_ptr()}) == 3
    ones.zero_()
    assert compiled(x)[-1].tolist() == [1, 1]


def test_any_strides_run_without_compiling_again():
    model = mlp()
    compiled = mlirpipe.compile(model, (torch.randn(6, 7),))
    before = mlirpipe.summaries()[-1]
    misaligned = torch.randn(43)[1:].view(6, 7)
    for x in (
        torch.randn(7, 6).t(),
        torch.randn(7).expand(6, 7),
        torch.randn(6, 14)[:, ::2],
        misaligned,
    ):
        assert_same(compiled(x), model(x))
    assert mlirpipe.summaries()[-1] is before


def test_channels_last_stays_channels_last():
    model = nn.Conv2d(3, 5, 3)
    x = torch.randn(2, 3, 9, 8).contiguous(memory_format=torch.channels_last)
    assert check(model, x)(x).stride() == model(x).stride()


def test_as_strided_follows_the_inputs_own_layout():
    def function(x):
        return (x + 1).as_strided((2, 2), (1, 3))

    compiled = check(function, torch.randn(3, 4), fallback=True)
    x = torch.randn(4, 3).t()
    assert_same(compiled(x), function(x))


def test_writes_reach_inputs_and_views():
    def function(x, y):
        view = x[1]
        x.mul_(2)
        y[:, 0] = view[:3]
        return view + 1

    inputs = torch.randn(3, 4), torch.randn(3, 2)
    compiled, expected = mlirpipe.compile(function, inputs), copy.deepcopy(inputs)
    assert_same((compiled(*inputs), inputs), (function(*expected), expected))
    with pytest.raises(mlirpipe.Error, match="shares memory"):
        compiled(inputs[0], inputs[0][:, :2])


def test_an_in_place_op_is_seen_through_an_earlier_view():
    def function(x):
        y = x + 1
        flat = y.view(-1)
        y.relu_()
        return flat * 2

    check(function, torch.randn(3, 4))


def test_a_write_to_a_view_reaches_the_tensor_that_is_returned():
    def function(x):
        y = x.flip(0)
        y[0].copy_(x[0] * 5)
        y[1].relu_()
        return y

    check(function, torch.randn(3, 4))


def test_buffers_are_state_that_all_shapes_share():
    model = Counter()
    compiled = mlirpipe.compile(model, (torch.ones(2),))
    assert [compiled(torch.ones(size))[0].item() for size in (2, 2, 3, 2)] == [1, 2, 3, 4]
    assert model.calls == 0


def test_an_assigned_buffer_is_state_and_a_plain_attribute_is_refused():
    class Running(nn.Module):
        def forward(self, x):
            before, self.total = self.total, self.total + x
            return before

    inner, x = Running(), torch.ones(2)
    inner.total = torch.zeros(2)
    with pytest.raises(mlirpipe.Error, match=r"assigns 0\.total.* registered buffer"):
        mlirpipe.compile(nn.Sequential(inner), (x,))
    del inner.total
    inner.register_buffer("total", torch.zeros(2))
    compiled = mlirpipe.compile(nn.Sequential(inner), (x,))
    assert [compiled(x)[0].item() for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("exact", [False, True])
def test_exact_is_marked_for_the_passes(monkeypatch, exact):
    marks, compile_module = [], subgraph_compiler.compile_module

    def watching(module, *args, **kwargs):
        marks.append("mlirpipe.exact" in module.body.operations[0].attributes)
        return compile_module(module, *args, **kwargs)

    monkeypatch.setattr(subgraph_compiler, "compile_module", watching)
    x = torch.randn(3)
    check(lambda x: x + 1, x, options={"exact": exact})
    torch.compile(lambda x: x + 1, backend="mlirpipe", options={"exact": exact})(x)
    assert marks == [exact, exact]


def test_vmap_and_recurrent_layers():
    check(torch.vmap(lambda x: x @ x.T), torch.randn(3, 2, 4))
    check(nn.LSTM(3, 4), torch.randn(2, 1, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_in_training_mode_updates_its_statistics(dtype):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x), self.running_var.clone()

    # In bf16 eager rounds the mean before it subtracts it, so f32 is the better judge.
    exact, inputs = Model(4), torch.randn(2, 6, 4, dtype=dtype)
    compiled = mlirpipe.compile(Model(4, dtype=dtype), (inputs[0],), fallback=False)
    for x in inputs:
        assert_same(compiled(x), tuple(result.to(dtype) for result in exact(x.float())))


def test_an_object_that_the_model_changes_is_changed():
    def remember(x, history):
        history.append(history[-1] + x)
        return history

    x, history = torch.ones(2), [torch.ones(2)]
    compiled = mlirpipe.compile(remember, (x, history))
    assert len(history) == 1
    assert compiled(x, history) is history
    assert history[1].tolist() == [2, 2]


def test_weights_are_a_snapshot():
    class Model(nn.Linear):
        def forward(self, x):
            return torch.igamma(super().forward(x).abs(), self.bias.abs()), self.weight

    model, x = Model(4, 3), torch.randn(2, 4)
    expected, compiled = copy.deepcopy(model(x)[0]), mlirpipe.compile(model, (x,))
    weight = model.weight.clone()
    for parameter in model.parameters():
        parameter.normal_()
    assert_same(compiled(x), (expected, weight))


def test_other_shapes_never_mix_old_and_new_weights():
    model, x = mlp(), torch.randn(9, 7)
    expected, compiled = model(x), mlirpipe.compile(model, (torch.randn(4, 7),))
    model[0].weight.mul_(2)
    try:
        assert_same(compiled(x), expected)
    except mlirpipe.Error as error:
        assert "0.weight" in str(error)


def test_the_cache_of_shapes_is_bounded(monkeypatch):
    monkeypatch.setattr("mlirpipe.api.compiled.CACHED_VARIANTS", 2)
    compiled = mlirpipe.compile(
        lambda x: x + torch.arange(len(x)), (torch.zeros(2),), dynamic_shapes=False
    )
    compiles = 0
    for size in (3, 4, 3, 5, 3, 2, 4):
        latest = mlirpipe.summaries()[-1]
        assert compiled(torch.zeros(size)).tolist() == list(range(size))
        compiles += mlirpipe.summaries()[-1] is not latest
    assert compiles == 4


def test_an_exported_program_from_a_file(tmp_path):
    model, rows = mlp(), Dim("rows", max=20)
    program = torch.export.export(model, (torch.randn(4, 7),), dynamic_shapes=({0: rows},))
    torch.export.save(program, tmp_path / "model.pt2")
    compiled = mlirpipe.compile(torch.export.load(tmp_path / "model.pt2"), fallback=False)
    for x in (torch.randn(4, 7), torch.randn(11, 7)):
        assert_same(compiled(x), model(x))
    assert list(compiled.summary.by_scope()) == ["0", "1", "2"]
    with pytest.raises(mlirpipe.Error, match="20"):
        compiled(torch.randn(21, 7))


def test_autocast_is_fixed_when_compiling():
    model, x = mlp(), torch.randn(4, 7)
    with torch.autocast("cpu", torch.bfloat16):
        compiled, expected = mlirpipe.compile(model, (x,), fallback=False), model(x)
    assert_same(compiled(x), expected, atol=1e-2, rtol=2e-2)
    assert compiled(x[:3]).dtype == torch.bfloat16


def test_threads_and_earlier_results():
    model, inputs = mlp(), list(torch.randn(64, 6, 7))
    compiled = mlirpipe.compile(model, (inputs[0],))
    inputs[5::16] = torch.randn(4, 3, 7)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, inputs)), [model(x) for x in inputs])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(4, 7).double(),), r"compiled for \(float32\[4, 7\]\).*float64\[4, 7\]"),
        ((torch.ones(4, 8),), r"compiled for \(float32\[4, 7\]\).*float32\[4, 8\]"),
        ((torch.ones(4, 7, device="meta"),), "on meta"),
        ((), r"called with \(\)"),
        ((collections.deque([torch.ones(4, 7)]),), "cannot be passed in a deque"),
        ((numpy.ones((4, 7)),), "numpy.ndarray.*torch.from_numpy"),
        ((torch.ones(4, 7).to_sparse(),), "sparse"),
    ],
)
def test_a_bad_call_says_what_was_expected(args, message):
    compiled = mlirpipe.compile(nn.Linear(7, 2), (torch.randn(4, 7),))
    with pytest.raises(mlirpipe.Error, match=message):
        compiled(*args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mlirpipe.compile("model.pt2", (x,)), "nn.Module, a function"),
        (lambda x: mlirpipe.compile(mlp()), "example inputs"),
        (lambda x: mlirpipe.compile(mlp(), {"input": x}), "tuple"),
        (lambda x: mlirpipe.compile(mlp(), x.numpy()), "torch.from_numpy"),
        (lambda x: mlirpipe.compile(lambda x: x.numpy(), (x,)), "torch.compile.* can run. .*numpy"),
        (lambda x: mlirpipe.compile(mlp(), (x,), target="tpu"), "tpu"),
        (lambda x: mlirpipe.compile(mlp(), (x,), pipeline="cse"), "Pipeline"),
        (
            lambda x: mlirpipe.compile(lambda x: x if x.sum() > 0 else -x, (x,)),
            "test_compile.*torch.compile.* can run. GuardOn",
        ),
    ],
)
def test_a_bad_compile_names_the_cause(call, message):
    with pytest.raises(mlirpipe.Error, match=message):
        call(torch.randn(4, 7))


@pytest.mark.parametrize("index", [10, -1, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    compiled = check(nn.Embedding(10, 4), torch.tensor([1, 9]))
    with pytest.raises(IndexError, match="embedding of 10 rows"):
        compiled(torch.tensor([0, index]))
    assert compiled(torch.tensor([0, 1])).isfinite().all()


@pytest.mark.parametrize(
    ("finish", "instructions"),
    [
        (lambda y: y.flatten(1), 1),
        (lambda y: y.view(6, 5).unsqueeze(0).unflatten(1, (3, 2)), 1),
        (lambda y: (y, y.flatten()), 2),
        (lambda y: (y.flatten(), y.view(6, 5)), 3),
        (lambda y: y.mT.unsqueeze(0), 1),
    ],
    ids=["one", "several", "with its source", "two of one source", "transposed"],
)
def test_a_result_is_written_in_the_shape_that_it_is_returned_in(finish, instructions):
    def model(x):
        return finish(x.exp())

    x = torch.randn(2, 3, 5)
    compiled = check(model, x)
    actual, expected = tensors_in(compiled(x)), tensors_in(model(x))
    assert len(compiled._first.program.instructions) == instructions
    assert [tensor.stride() for tensor in actual] == [tensor.stride() for tensor in expected]
    assert len({tensor.data_ptr() for tensor in actual}) == 1


def test_a_repeated_call_with_other_tensors():
    table = torch.randn(5, 4)

    def model(x, ids):
        return x.t() + 1, table[ids] * x

    x, ids = torch.randn(3, 4), torch.tensor([4, 0, 2])
    compiled = mlirpipe.compile(model, (x, ids), dynamic_shapes=False)
    first = compiled(x, ids)
    for other in (-x, x._neg_view(), torch.randn(4, 3).t(), nn.Parameter(x), x[:1], x):
        assert_same(compiled(other, ids), model(other, ids))
    assert_same(first, model(x, ids))
    with pytest.raises(IndexError):
        compiled(x, ids + 1)
    with pytest.raises(mlirpipe.Error, match="dtypes"):
        compiled(x.double(), ids)
    assert_same(compiled(x, ids), first, check_stride=True)


def test_a_repeated_call_writes_inputs_and_calls_pytorch():
    def model(cache, new):
        cache[1:3] = new
        return torch.lgamma(cache * cache + 1), cache.t()

    cache, new = torch.randn(5, 4), torch.randn(2, 4)
    compiled = mlirpipe.compile(model, (cache, new))
    for scale in (1, 2, 3):
        twin, version = cache.clone(), cache._version
        assert_same((compiled(cache, new * scale), cache), (model(twin, new * scale), twin))
        assert cache._version > version
    with pytest.raises(mlirpipe.Error, match="shares memory"):
        compiled(cache, cache[3:])
