"""One compile for many shapes: `dynamic_shapes`, guards, and sizes that depend on data."""

import os
import warnings

import pytest
import torch
from eager import assert_same, fenced, fenced_results, poisoned
from random_graphs import random_dynamic_graph
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.errors import InputError

DRAWS = int(os.environ.get("MLIRPIPE_TEST_DRAWS", 4))


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    variants._summaries.clear()
    with torch.no_grad():
        yield


def compiles_for(compiled, model, calls, **tolerances):
    """Checks each call against eager, and returns how many compiles there have been."""
    for args in calls:
        args = args if isinstance(args, tuple) else (args,)
        with poisoned():
            actual = compiled(*args)
        assert_same(actual, model(*args), **({"atol": 1e-5, "rtol": 1e-4} | tolerances))
    return len(mlirpipe.summaries())


def rows(*counts):
    return [torch.randn(count, 6) for count in counts]


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))


@pytest.mark.parametrize(
    ("dynamic_shapes", "compiles"),
    [(None, 2), (True, 1), (False, 4), (({0: Dim("rows")},), 1), ({"input": (Dim.AUTO, None)}, 1)],
)
def test_each_kind_of_dynamic_shapes(dynamic_shapes, compiles):
    model = mlp()
    compiled = mlirpipe.compile(model, rows(4), dynamic_shapes=dynamic_shapes)
    assert compiles_for(compiled, model, rows(4, 7, 1, 33, 7)) == compiles


def test_an_example_of_one_row_serves_many():
    model = mlp()
    compiled = mlirpipe.compile(model, rows(1), dynamic_shapes=True)
    assert compiles_for(compiled, model, rows(1, 5, 2)) == 1


def test_a_trace_that_cannot_serve_one_row_is_not_finished(capsys):
    def model(x):
        y = (x + 1 if x.shape[0] == 1 else x - 1).relu()
        print("symbolic" if isinstance(x.shape[0], torch.SymInt) else "fixed")
        return y

    compiled = mlirpipe.compile(model, tuple(rows(1)), dynamic_shapes=True)
    assert capsys.readouterr().out == "fixed\n"
    assert compiles_for(compiled, model, rows(1, 3, 5)) == 2


def test_sizes_outside_the_declared_range_are_refused():
    shapes = ({0: 2 * Dim("pairs", min=2, max=5)},)
    compiled = mlirpipe.compile(lambda x: x.exp(), rows(4), dynamic_shapes=shapes)
    assert compiles_for(compiled, torch.exp, rows(10, 6)) == 1
    for count, text in [(12, "at most 10"), (2, "at least 4"), (7, "follow from pairs")]:
        with pytest.raises(InputError, match=f"dimension 0 of input 0 must (be )?{text}"):
            compiled(*rows(count))


@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        ("all", "a bool, a dict or a tuple"),
        ({"y": None}, "'y', which is not an input"),
        (({2: Dim.AUTO},), "dimension 2 of input 0"),
        (({0: "rows"},), "no torch.export.Dim"),
        ((None, None), "an entry for each of x"),
    ],
)
def test_bad_dynamic_shapes_are_named(shapes, text):
    with pytest.raises(InputError, match=text):
        mlirpipe.compile(lambda x: x + 1, rows(4), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.sin() if x.shape[0] > 5 else x.cos(), id="branch"),
        pytest.param(lambda x: x[:5].sum(0) + x[-3:].sum(0), id="clamped slices"),
        pytest.param(lambda x: x.squeeze() + 1, id="squeeze"),
        pytest.param(
            lambda x: (x * x.size(0) ** -0.5, x.size(0) // 2, x.size(0) > 2), id="numbers"
        ),
        pytest.param(lambda x: sum(row.exp() for row in x.split(4)[0]), id="loop"),
        pytest.param(lambda x: x.flatten()[1::4].flip(0), id="steps"),
    ],
)
def test_code_that_depends_on_sizes_is_never_run_for_the_wrong_ones(function):
    compiled = mlirpipe.compile(function, rows(8), dynamic_shapes=True)
    assert compiles_for(compiled, function, rows(8, 2, 6, 1, 5, 13, 3)) <= 5


@pytest.mark.filterwarnings("ignore:mlirpipe is compiling")
def test_sizes_that_were_equal_or_broadcast_may_part():
    compiled = mlirpipe.compile(torch.mul, rows(3, 3), dynamic_shapes=True)
    calls = [tuple(rows(*counts)) for counts in [(5, 5), (1, 4), (4, 1), (1, 1), (0, 0), (0, 1)]]
    compiles_for(compiled, torch.mul, calls)
    with pytest.raises(InputError, match="called with"):
        compiled(*rows(3, 4))


def test_many_inputs_of_one_shape_share_their_symbols_until_they_differ():
    def function(*parts):
        return [part.softmax(0) for part in parts]

    compiled = torch.compile(function, backend="mlirpipe")
    calls = [tuple(rows(*[count] * 5)) for count in (3, 4, 9)]
    assert compiles_for(compiled, function, calls) == 2
    assert compiles_for(compiled, function, [tuple(rows(2, 3, 4, 5, 6)), calls[1]]) == 3


def test_assigning_to_a_slice_serves_one_row_and_a_full_cache():
    def write(cache, new):
        cache[:, 3 : 3 + new.shape[1]] = new
        return cache.sum(1)

    compiled = mlirpipe.compile(
        write, (torch.ones(2, 9, 6), torch.ones(2, 4, 6)), dynamic_shapes=True
    )
    for batch, capacity, count in [(1, 9, 1), (3, 5, 2), (1, 40, 7)]:
        cache, new = torch.randn(batch, capacity, 6), torch.randn(batch, count, 6)
        twin = cache.clone()
        assert_same((compiled(cache, new), cache), (write(twin, new), twin))
    assert len(mlirpipe.summaries()) == 1


def test_a_saved_program_serves_every_size_and_names_a_broken_limit(tmp_path):
    table = nn.Embedding(20, 6)

    def model(x):
        return x + table.weight[: x.shape[1]]

    mlirpipe.compile(model, (torch.randn(2, 5, 6),), dynamic_shapes=True).save(tmp_path / "m")
    loaded = mlirpipe.load(tmp_path / "m")
    compiles_for(loaded, model, [torch.randn(*shape, 6) for shape in [(1, 1), (3, 20), (7, 2)]])
    with pytest.raises(InputError, match=r"it needs .*20.*s1 = 21"):
        loaded(torch.randn(2, 21, 6))


def test_flops_are_symbolic_and_the_profile_evaluates_them(tmp_path):
    compiled = mlirpipe.compile(nn.Linear(6, 5, bias=False), rows(4), dynamic_shapes=True)
    assert [str(record.flops) for record in compiled.summary.records] == ["60*s0"]
    assert str(compiled.kernels[0].flops) == "60*s0"
    profile = compiled.profile(*rows(11))
    assert profile.total.flops == profile.summary.records[0].flops == 660
    assert profile.total.bytes > 4 * 11 * (6 + 5)
    profile.to_html(tmp_path / "page.html")
    assert "660" in str(profile)


@pytest.mark.parametrize("through_dynamo", [False, True])
def test_repeated_recompiles_give_one_warning_that_says_what_changed(through_dynamo):
    def function(x, mode):
        return x + len(mode)

    compiled = torch.compile(function, backend="mlirpipe")
    if not through_dynamo:
        compiled = mlirpipe.compile(function, (*rows(2), ""))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiles_for(compiled, function, [(*rows(2), "a" * length) for length in range(8)])
    (text,) = (str(item.message) for item in caught if "mlirpipe" in str(item.message))
    assert "function for the 7th time" in text and "'aaaaa'" in text


def test_torch_compile_compiles_a_dynamic_graph_once():
    model = mlp()
    compiled = torch.compile(model, backend="mlirpipe", dynamic=True, options={"fallback": False})
    assert compiles_for(compiled, model, rows(4, 7, 2, 33, 130)) == 1


def masked_mean(x):
    picked = x[x[:, 0] > 0]
    return picked.softmax(-1) @ x[:2].T, picked.sum(0) / (picked.shape[0] + 1)


def nonzero_rows(x):
    places = (x > 1).nonzero()
    return x[places[:, 0]].tanh() * places[:, 1:]


def counted_range(x):
    return torch.arange((x > 1).sum().item()).float().exp().cumsum(0).log()


@pytest.mark.parametrize("through_dynamo", [False, True])
@pytest.mark.parametrize("function", [masked_mean, nonzero_rows, counted_range])
def test_sizes_that_depend_on_data_are_symbols_to_later_kernels(function, through_dynamo):
    compiled = torch.compile(function, backend="mlirpipe", fullgraph=True)
    if not through_dynamo:
        compiled = mlirpipe.compile(function, rows(9))
    none, one = -torch.ones(9, 6), -torch.ones(9, 6)
    one[4, 0] = 2
    assert compiles_for(compiled, function, [*rows(9, 9), none, one, torch.full((9, 6), 2.0)]) == 1
    names = {record.op.split(".")[1] for record in mlirpipe.summaries()[0].fallbacks}
    assert names <= {"index", "nonzero", "item", "_local_scalar_dense", "_assert_scalar"}


def test_ragged_bags():
    bags, head = nn.EmbeddingBag(30, 6), nn.Linear(6, 2)

    def model(ids, offsets):
        return head(bags(ids, offsets))

    calls = [
        (torch.randint(30, (count,)), torch.tensor(offsets))
        for count, offsets in [(7, [0, 2, 5]), (3, [0, 0]), (40, [0, 1, 1, 9, 33])]
    ]
    compiled = mlirpipe.compile(model, calls[0], dynamic_shapes=True)
    assert compiles_for(compiled, model, calls) == 1
    assert compiled.summary.by_operator()["aten.linear.default"].delegated == 1


def test_training_with_changing_batches():
    model = mlp()
    compiled = torch.compile(model, backend="mlirpipe", dynamic=True)
    for x in rows(4, 9, 17):
        labels = torch.randint(3, (len(x),))
        with torch.enable_grad():
            actual, expected = (
                torch.autograd.grad(F.cross_entropy(f(x), labels), [*model.parameters()])
                for f in (compiled, model)
            )
        assert_same(actual, expected)
    assert [summary.fallbacks for summary in mlirpipe.summaries()] == [[], []]


@pytest.mark.filterwarnings("ignore:mlirpipe is compiling")
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_random_graph_at_random_sizes(seed):
    graph, calls = random_dynamic_graph(seed)
    compiled = mlirpipe.compile(graph, graph.inputs, dynamic_shapes=True)
    for inputs in [graph.inputs, *calls]:
        try:
            wanted = graph(*inputs)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        compiled(*inputs)
        with fenced_results():
            outputs = compiled(*map(fenced, inputs))
        for actual, expected in zip(outputs, wanted, strict=True):
            slack = 1e-4 * max([1, *expected.abs().flatten().tolist()])
            torch.testing.assert_close(actual, expected, rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_native_path_serves_other_sizes_only_where_it_is_right(is_saved, tmp_path):
    table = torch.randn(5, 4)

    def model(x, ids):
        return x + 1, (table[ids] * x).sum(1)

    def call(count):
        return torch.randn(count, 4), torch.randint(5, (count,))

    rows = Dim("rows", min=4, max=50)
    compiled = mlirpipe.compile(model, call(6), dynamic_shapes=({0: rows}, {0: rows}))
    if is_saved:
        compiled.save(tmp_path / "model")
        compiled = mlirpipe.load(tmp_path / "model")
    compiled(*call(6))
    compiled._call = lambda *_: NotImplemented  # What native code cannot serve goes there.
    calls = [call(count) for count in (6, 49, 4, 17)]
    x, ids = calls[-1]
    others = x._neg_view(), torch.randn(4, 17).t(), torch.randn(17, 8)[:, ::2]
    for args in calls + [(other, ids) for other in others]:
        assert_same(compiled(*args), model(*args))
    for refused in (call(51), (x, ids[1:]), (x[:, :3].clone(), ids), (x.double(), ids), (x,)):
        assert compiled(*refused) is NotImplemented
    with pytest.raises(IndexError):
        compiled(x, ids + 5)


def test_a_built_in_takes_an_entry_for_each_argument():
    weights = torch.randn(6, 5)
    calls = [(x, weights) for x in rows(4, 9, 33)]
    compiled = mlirpipe.compile(torch.matmul, calls[0], dynamic_shapes=({0: Dim("rows")}, None))
    assert compiles_for(compiled, torch.matmul, calls) == 1
    with pytest.raises(InputError, match="an entry for each of argument 0, argument 1"):
        mlirpipe.compile(torch.matmul, calls[0], dynamic_shapes=(None,))


def test_a_call_goes_to_the_same_program_whatever_came_before():
    compiled = mlirpipe.compile(torch.exp, (torch.randn(6),))
    for count in (7, 8):
        compiled(torch.randn(count))
    compiled(torch.randn(6))
    first, later = (member.entry for member in compiled._programs.contents.members)
    assert first.last_use > later.last_use


@pytest.mark.parametrize("columns", [3, 16, 70])
def test_a_matmul_has_every_edge_of_its_tile(columns):
    model = nn.Linear(37, columns)
    compiled = mlirpipe.compile(model, (torch.randn(9, 37),), dynamic_shapes=True)
    for count in range(1, 62):
        x = fenced(torch.randn(count, 37))
        with fenced_results():
            assert_same(compiled(x), model(x))
