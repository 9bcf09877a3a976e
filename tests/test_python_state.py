"""What a model keeps in Python objects is followed or refused by name, and never frozen."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import numbers
import random
import time
import types

import numpy as np
import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Scripted(nn.Module):
    """Runs `source`, which leaves its result in `y`."""

    calls = 0

    def __init__(self, source):
        super().__init__()
        self.past, self.cache, self.seen, self.steps, self.kept = [], {}, set(), 0, torch.ones(3)
        self.frames = collections.deque([torch.zeros(3)] * 4, maxlen=4)
        self.helper = types.SimpleNamespace(position=0, inner=types.SimpleNamespace(items=[]))
        self.ticks, self.signs = itertools.count(), itertools.cycle([1, 1, 1, -1])
        self.array, self.history = np.zeros(1), ()
        scope = {"torch": torch, "random": random, "np": np, "total": 0, "memory": {}}
        scope |= {"time": time, "variable": contextvars.ContextVar("variable", default=0)}
        exec(f"def run(self, x, flag):\n global total\n y = x * 2\n {source}\n return y", scope)
        self.run = scope["run"]

    def forward(self, x, flag=False):
        return self.run(self, x, flag)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("self.past.append(x); y = sum(self.past)", "past"),
        ("self.past.append(x); y = self.past[-9] if len(self.past) > 8 else y", "past"),
        ("y = self.cache['k'] = self.cache.get('k', 0) + x", r"cache\['k'\]"),
        ("y = self.cache.setdefault('first', x) + x", r"cache\['first'\]"),
        ("y = self.cache.setdefault('noise', torch.randn(3)) + x", "noise"),
        ("y = self.cache.setdefault('n', torch.zeros(3)).add_(1) * x", r"cache\['n'\]"),
        ("y = y if self.seen else x; self.seen.add(1)", "seen"),
        ("self.frames.append(x); y = self.frames[0] + x", "frames"),
        ("self.history += (x,); y = self.history[0]", "history"),
        ("self.helper.position += 1; y = x * self.helper.position", "helper.position"),
        ("self.helper.inner.items.append(1); y = x * len(self.helper.inner.items)", "inner.items"),
        ("self.steps += 1; y = x if self.steps > 100 else y", "steps"),
        ("type(self).calls += 1; y = x * self.calls", "Scripted.calls"),
        ("total += 1; y = x * (total // 50)", "total"),
        ("y = memory['h'] = memory.get('h', 0) + x", r"memory\['h'\]"),
        ("y = self.frames[0][:].add_(x) * 2", r"writes frames\[0\] in place"),
        ("y = self.kept.add_(x) * 2", "writes kept in place"),
        ("variable.set(variable.get() + x); y = variable.get()", "variable"),
        ("y = x * time.perf_counter()", "time"),
        ("y = x * next(self.ticks)", "ticks"),
        ("y = x * next(self.signs)", "signs"),
        ("self.array += 1; y = x * float(self.array[0])", "array"),
        ("y = x if random.random() < 0.999 else y", "random"),
        ("y = x * np.random.rand()", "rand"),
    ],
)
def test_state_in_python_objects_is_refused_by_name(source, name):
    model = Scripted(source)
    with pytest.raises(mlirpipe.Error, match=name):
        mlirpipe.compile(model, (torch.randn(3),))
    assert not (model.past or model.cache or model.seen or model.helper.inner.items)
    assert (model.steps, model.calls, model.helper.position, model.history) == (0, 0, 0, ())
    assert type(model(torch.randn(3))) is torch.Tensor
    Scripted.calls = 0


@pytest.mark.parametrize("place", ["self.kept", "self.cache['k']", "memory['k']"])
@pytest.mark.parametrize("first", [False, True])
def test_what_one_kind_of_call_keeps_for_another_is_refused(place, first):
    model = Scripted(f"if flag: {place} = x + 1\n else: y = x + {place}")
    model(torch.randn(3), True)
    compiled = mlirpipe.compile(model, (torch.randn(3), first))
    with pytest.raises(mlirpipe.Error, match=r"reads and assigns (kept|cache|memory)"):
        compiled(torch.randn(3), not first)


@pytest.mark.parametrize(
    "source",
    [
        "y = x + self.cache.setdefault(len(x), torch.arange(len(x)))",
        "y = x + memory.setdefault(len(x), torch.arange(len(x)))",
        "self.steps += 1; self.past.append(y); y = self.past[-1] + 1",
        "self.past.clear(); self.past += [x, y]; y = sum(self.past)",
        "self.lazy = getattr(self, 'lazy', []); self.lazy.append(x)",
        "self.helper.last = x + 1; y = self.helper.last * 2",
    ],
)
def test_caches_and_scratch_space_compile(source):
    model, eager = Scripted(source), Scripted(source)
    compiled = mlirpipe.compile(model, (torch.randn(3),))
    for x in map(torch.randn, (3, 3, 5, 3)):
        assert_same(compiled(x), eager(x))
    assert not (model.cache or model.steps)
    assert_same([model.past, vars(model.helper)], [eager.past, vars(eager.helper)])
    assert type(model(x)) is torch.Tensor


def test_a_buffer_may_cache_a_table_whose_size_an_attribute_records():
    source = (
        "if len(x) > self.steps: self.steps, self.table = len(x), torch.arange(len(x))\n"
        " y = x * self.table[: len(x)]"
    )
    model = Scripted(source)
    model.register_buffer("table", None)
    compiled = mlirpipe.compile(model, (torch.randn(2),))
    for x in map(torch.randn, (2, 2, 3, 2)):
        assert_same(compiled(x), x * torch.arange(len(x)))


def test_no_shape_sees_a_setting_that_the_others_do_not():
    model = Scripted("y = x * self.cache['scale']")
    model.cache.update(scale=2.0, unused=0)
    compiled = mlirpipe.compile(model, (torch.randn(3),), dynamic_shapes=False)
    model.cache["unused"], x = 1, torch.randn(4)
    assert_same(compiled(x), x * 2)
    model.cache["scale"] = 3.0
    with pytest.raises(mlirpipe.Error, match=r"cache\['scale'\].* changed since"):
        compiled(torch.randn(5))


def test_a_cached_function_is_left_with_no_traced_tensor():
    @functools.lru_cache
    def triangle(size):
        return torch.ones(size, size).tril()

    def model(x):
        return triangle(x.shape[0]) @ x

    compiled = mlirpipe.compile(model, (torch.randn(3, 2),))
    for x in (torch.randn(3, 2), torch.randn(4, 2)):
        assert_same(compiled(x), model(x))
        assert type(model(x)) is torch.Tensor


class Recorder:
    def __init__(self, model):
        self.by_name, self.outputs, self.last, self.calls = {}, [], None, 0
        self.recent = collections.deque(maxlen=2)
        model[0].register_forward_hook(self.record)

    def record(self, _module, _args, output):
        self.by_name.update(hidden=output.detach(), shape=output.shape)
        self.outputs.append(output.sum())
        self.by_name.setdefault("all", []).append(output.max())
        self.recent.append(output.mean())
        self.last, self.calls = output, self.calls + 1

    def contents(self):
        return [self.by_name, self.outputs, list(self.recent), self.last, self.calls]


def test_a_hook_records_each_call_and_nothing_of_the_trace(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    eager = copy.deepcopy(model)
    actual, expected = Recorder(model), Recorder(eager)
    compiled = mlirpipe.compile(model, (torch.randn(2, 4),))
    for x in (torch.randn(rows, 4) for rows in (2, 2, 5, 7)):
        assert_same(actual.contents(), expected.contents())
        assert_same(compiled(x), eager(x))
    assert_same(actual.contents(), expected.contents())
    (main,) = mlirpipe.import_model(model, (x,)).body.operations
    assert len(main.type.results) == 1
    compiled.save(tmp_path / "model")
    assert_same(mlirpipe.load(tmp_path / "model")(x), eager(x))


def test_a_function_may_read_what_its_hooks_have_just_recorded():
    layers, features = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), []
    for layer in layers:
        layer.register_forward_hook(lambda _module, _args, output: features.append(output))

    def model(x):
        features.clear()
        layers(x)
        return torch.cat(features)

    compiled = mlirpipe.compile(model, (torch.randn(2, 4),))
    assert features == []
    for x in torch.randn(2, 2, 4):
        actual = compiled(x), list(features)
        assert_same(actual, (model(x), features))


def test_a_failed_trace_leaves_nothing_behind():
    kept = {}

    def model(x):
        kept["x"] = x
        return x if x.sum() > 0 else -x

    with pytest.raises(mlirpipe.Error, match="branches on data"):
        mlirpipe.compile(model, (torch.randn(2),))
    assert kept == {}


@pytest.mark.parametrize("assigns", [False, True])
def test_a_buffer_is_followed_through_a_helper_that_holds_it(assigns):
    write = "self.total = self.total + x" if assigns else "self.helper.total.add_(x)"
    model, eager = (Scripted(f"{write}; y = self.total + 2 * self.helper.total") for _ in range(2))
    for each in (model, eager):
        each.register_buffer("total", torch.ones(3))
        each.helper.total = each.total
    compiled = mlirpipe.compile(model, (torch.randn(3),))
    for x in torch.randn(3, 3):
        assert_same(compiled(x), eager(x))
    assert_same(model.total, torch.ones(3))


class Scaler:
    def __init__(self):
        self.scale, self.shift = 2.0, torch.randn(3)

    def __call__(self, x):
        self.shift = self.shift + 1
        return x * self.scale + self.shift


class Slotted:
    __slots__ = ("scale", "shifts", "unset")

    def __init__(self):
        self.scale, self.shifts = 2.0, [torch.randn(3)]

    def apply(self, x):
        self.shifts = [self.shifts[0] + 1]
        return x * self.scale + self.shifts[0]


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.scale = 2.0
        self.register_buffer("total", torch.zeros(3), persistent=False)

    def forward(self, x):
        return super().forward(self.total.add_(x)) * self.scale


@pytest.mark.parametrize(
    ("kind", "passed"),
    [
        (Scaler, lambda item: item),
        (Counting, lambda item: item),
        (Slotted, lambda item: item.apply),
        (Slotted, lambda item: functools.partial(Slotted.apply, item)),
        (Scaler, lambda item: lambda x: item(x)),
    ],
)
def test_what_a_callable_argument_holds_is_an_input(kind, passed):
    item = kind()
    twin = copy.deepcopy(item)
    compiled = mlirpipe.compile(lambda x, function: function(x), (torch.randn(3), passed(item)))
    first = mlirpipe.summaries()[-1]
    for scale in (2.0, 2.0, 0.5):
        assert mlirpipe.summaries()[-1] is first
        item.scale = twin.scale = scale
        x = torch.randn(3)
        assert_same(compiled(x, passed(item)), passed(twin)(x))


def test_a_function_that_is_an_argument_sees_its_globals_change():
    scope = {"scale": 2.0, "shift": torch.randn(3)}
    function, x = eval("lambda x: x * scale + shift", scope), torch.randn(3)
    compiled = mlirpipe.compile(lambda x, f, g: g(f(x)), (x, function, torch.relu))
    for change in ({}, {"shift": torch.randn(3)}, {"scale": 3.0}):
        scope.update(change)
        assert_same(compiled(x, function, torch.relu), function(x).relu())


@pytest.mark.parametrize("argument", [iter([1, 2]), {"a": 1}.get])
def test_an_argument_that_cannot_be_taken_apart_is_refused(argument):
    with pytest.raises(mlirpipe.Error, match="cannot follow what the"):
        mlirpipe.compile(lambda x, _: x + 1, (torch.randn(3), argument))


def test_slots_keep_the_order_of_their_fields():
    pair = dataclasses.make_dataclass("Pair", ["b", "a"], slots=True)(torch.ones(1), torch.ones(2))
    compiled = mlirpipe.compile(lambda pair: pair.a + pair.b, (pair,))
    assert "Pair(b=float32[1], a=float32[2])" in repr(compiled)


@pytest.mark.parametrize(
    ("function", "compiles"),
    [
        (lambda x: x[: x.shape[0] // 2] + 1 if isinstance(x.shape[0], int) else x, 2),
        (lambda x: x + isinstance(x.shape[0] / 2, numbers.Real), 2),
        (lambda x: x * 2 if type(x.shape[0]) is int else x, 4),
        (lambda x: x * 2 if type(x.dim()) is int else x, 2),
        (lambda x: x * {"8": 2.0}.get(str(x.shape[0]), 0.5), 4),
        (lambda x: x * len(f"{x.shape[0]:d}"), 4),
        (lambda x: x * len(f"{x.shape}"), 4),
    ],
)
def test_a_size_that_comes_to_vary_is_still_an_int(function, compiles):
    compiled, seen = mlirpipe.compile(function, (torch.randn(4),)), []
    for x in map(torch.randn, (4, 6, 8, 10)):
        assert_same(compiled(x), function(x))
        seen.append(mlirpipe.summaries()[-1])
    assert len(set(map(id, seen))) == compiles


def test_what_the_garbage_collector_runs_is_not_the_models_state():
    phases = []

    def note(phase, _):
        phases.append(len(phases))

    def model(x):
        gc.collect(0)
        return x + len([[] for _ in range(5000)])

    gc.callbacks.append(note)
    try:
        compiled = mlirpipe.compile(model, (torch.ones(2),))
        gc.collect()
        before = len(phases)
        gc.disable()
        assert compiled(torch.ones(2)).tolist() == [5001, 5001] and len(phases) == before
    finally:
        gc.enable()
        gc.callbacks.remove(note)
