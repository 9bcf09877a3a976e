"""State belongs to the model: whole sequences of calls must give what eager gives."""

import copy
import os
import pickle
import random

import pytest
import torch
from eager import assert_same, poisoned
from slow_cases import slow_after
from torch import nn

import mlirpipe

DRAWS = int(os.environ.get("MLIRPIPE_TEST_DRAWS", 6))
WAYS = ["compile", "dynamo", "freeze"]


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def module(forward, **buffers):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return model


def prepared(way, model, example):
    if way == "compile":
        return mlirpipe.compile(model, example)
    return torch.compile(model, backend="mlirpipe", options={"freeze": way == "freeze"})


def assert_follows_eager(way, model, calls):
    eager, compiled = copy.deepcopy(model), prepared(way, model, calls[0])
    for args in calls:
        with poisoned():
            actual = compiled(*copy.deepcopy(args))
        assert_same(actual, eager(*copy.deepcopy(args)))
    return compiled, eager


def calls_with(*flags, size=2):
    return [(torch.full((size,), n + 1.0), flag) for n, flag in enumerate(flags)]


def written_by_some_calls(self, x, flag):
    if flag:
        self.a.copy_(x)
    return self.a * 2 + x


def shifted(self, x, flag):
    out = self.b + 0
    self.b.copy_(self.a)
    self.a.copy_(x)
    return out


def copied_after_a_write(self, x, flag):
    self.a.add_(x)
    self.b.copy_(self.a)
    return self.b * 2


def swapped(self, x, flag):
    self.a, self.b = self.b, self.a
    if flag:
        self.a.add_(x)
    return self.a - 2 * self.b


def starts_as_none(self, x, flag):
    self.h = x * 1 if self.h is None else self.h + x
    out = self.h * 1
    if not flag:
        self.h = None
    return out


def grows(self, x, flag):
    self.a = torch.cat([self.a, x]) if flag else self.a[-2:] + x
    return self.a.sum()


def data_assigned(self, x, flag):
    before = self.a
    if flag:
        self.a.data = self.a + x
    return before * 2


def data_written(self, x, flag):
    if flag:
        self.a.data.add_(x)
    return self.a * 2


def parameter_written(self, x, flag):
    if flag:
        self.w.data = self.w.data * 2
        self.w.add_(1)
    return x @ self.w


def tied_by_assignment(self, x, flag):
    if flag:
        self.a.add_(x)
    else:
        self.b = self.a
    return self.a + self.b


def stateful(forward):
    model = module(forward, a=torch.tensor([1.0, 2]), b=torch.tensor([5.0, 7]), h=None)
    model.w = nn.Parameter(torch.randn(2, 2))
    return model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "forward",
    [
        *(written_by_some_calls, shifted, copied_after_a_write, swapped, starts_as_none, grows),
        *(data_assigned, data_written, parameter_written, tied_by_assignment),
    ],
)
def test_state_is_followed(way, forward):
    calls = calls_with(False, True, False, True, True, False)
    assert_follows_eager(way, stateful(forward), calls)


@pytest.mark.parametrize("way", WAYS)
def test_a_write_reaches_a_buffer_that_is_a_view(way):
    def forward(self, x, flag):
        return self.whole.add_(x) * 1 if flag else self.row * x

    whole = torch.zeros(3, 2)
    model = module(forward, whole=whole, row=whole[1])
    assert_follows_eager(way, model, calls_with(False, True, False))


@pytest.mark.parametrize("in_eager", [False, True])
def test_a_write_across_a_graph_break_is_not_frozen(in_eager):
    def write(buffer, x):
        buffer.add_(x)

    write = torch.compiler.disable(write) if in_eager else write

    def forward(self, x, flag):
        before = self.a * x
        torch._dynamo.graph_break()
        write(self.a, x)
        torch._dynamo.graph_break()
        return before + self.a * 3

    assert_follows_eager("freeze", stateful(forward), calls_with(0, 0, 0))


@pytest.mark.parametrize("way", ["compile", "freeze"])
def test_constant_buffers_still_fold_and_state_compiles_once(way):
    def forward(self, x, flag):
        self.a = self.a + x
        return self.a * self.b.lgamma()

    compiled, eager = assert_follows_eager(way, stateful(forward), calls_with(0, 0, 0))
    latest = mlirpipe.summaries()[-1]
    assert not latest.fallbacks
    for args in calls_with(0, 0):
        with poisoned():
            assert_same(compiled(*args), eager(*args))
    assert mlirpipe.summaries()[-1] is latest


def test_running_or_switching_the_model_itself_changes_nothing():
    model, calls = stateful(data_assigned).eval(), calls_with(False, True, False)
    eager, compiled = copy.deepcopy(model), mlirpipe.compile(model, calls[0])
    for args in calls:
        model.train().a.add_(100)
        model(args[0], True)
        assert_same(compiled(*args), eager(*args))


def test_the_branches_of_cond_see_the_present_state():
    def forward(self, x, flag):
        self.a = self.a + x
        return torch.cond(x.sum() > 2, lambda x: x @ self.w + self.a, lambda x: x * self.a, (x,))

    assert_follows_eager("compile", stateful(forward), calls_with(0, 0, 0))


def test_a_returned_buffer_keeps_its_value():
    def forward(self, x, flag):
        if flag:
            self.a = self.a + x
        return self.a[:1]

    calls = calls_with(True, False, True)
    compiled, eager = mlirpipe.compile(stateful(forward), calls[0]), stateful(forward)
    assert_same([compiled(*args) for args in calls], [eager(*args) for args in calls])


def plain_none(self, x, flag):
    self.last = x * 1 if self.last is None else self.last + x
    return self.last


def counted(self, x, flag):
    self.steps += 1
    return x * self.steps


def in_a_dict(self, x, flag):
    self.table["total"] = self.table["total"] + x
    return self.table["total"]


def overlapping(self, x, flag):
    return self.b.add_(x) + self.end


def assigned_a_view(self, x, flag):
    self.b = self.a.add_(x)[:1]
    return self.b * 1


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (plain_none, "assigns last"),
        (counted, "assigns steps"),
        (in_a_dict, "assigns table"),
        (assigned_a_view, "assigns a and b"),
        (overlapping, "writes b and also uses end"),
    ],
)
def test_state_that_cannot_be_followed_is_refused_by_name(forward, name):
    model, total = stateful(forward), torch.zeros(2)
    model.register_buffer("end", model.b[1:])
    model.last, model.steps, model.table = None, 0, {"total": total}
    with pytest.raises(mlirpipe.Error, match=name):
        mlirpipe.compile(model, (torch.ones(2), True))
    assert (model.last, model.steps) == (None, 0) and model.table["total"] is total


def test_attributes_that_only_record_or_cache_are_accepted():
    def forward(self, x, flag):
        if self.size < len(x):
            self.size, self.table = len(x), torch.arange(len(x))
        self.last = x + self.table[: len(x)]
        self.log.append(self.last)
        return self.last

    model = module(forward)
    model.size, model.table, model.log = 0, None, []
    assert_follows_eager("compile", model, calls_with(0, size=5) + calls_with(0, size=3))
    assert [len(entry) for entry in model.log] == [5, 3]


def test_a_hook_that_the_first_call_installs_runs_once():
    def forward(self, x, flag):
        if not getattr(self, "is_hooked", False):
            self.inner.register_forward_hook(lambda _module, _args, out: out + 1)
            self.is_hooked = True
        return self.inner(x)

    model = module(forward)
    model.inner = nn.Identity()
    compiled = mlirpipe.compile(model, (torch.ones(2), 0))
    for x in (torch.ones(2), torch.ones(3)):
        assert_same((compiled(x, 0), model(x, 0)), (x + 1, x + 1))


def test_saved_shapes_share_state_and_none_is_left_out(tmp_path, monkeypatch):
    def forward(self, x, flag):
        if flag:
            self.a += x.sum()
        return self.a * x.sum()

    monkeypatch.setattr("mlirpipe.api.compiled.CACHED_VARIANTS", 1)
    calls = calls_with(False) + calls_with(False, size=3) + calls_with(True, size=4)
    compiled, eager = assert_follows_eager("compile", stateful(forward), calls)
    compiled.save(tmp_path / "model")
    loaded = mlirpipe.load(tmp_path / "model")
    for args in calls * 2:
        assert_same(loaded(*args), eager(*args))


def test_a_buffer_that_starts_as_none_is_saved_once_it_is_set(tmp_path):
    calls, eager = calls_with(True, True, True), stateful(starts_as_none)
    compiled = mlirpipe.compile(stateful(starts_as_none), calls[0])
    with pytest.raises(mlirpipe.Error, match="buffer h"):
        compiled.save(tmp_path / "model")
    assert_same(compiled(*calls[0]), eager(*calls[0]))
    compiled.save(tmp_path / "model")
    loaded = mlirpipe.load(tmp_path / "model")
    assert_same([loaded(*args) for args in calls], [eager(*args) for args in calls])


class Accumulator(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total.add_(super().forward(x).sum(0))
        return self.total * 1


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone_from_the_same_state_and_weights(duplicate, exported):
    model, x = Accumulator(), torch.randn(4, 3)
    eager, source = copy.deepcopy(model), model
    if exported:
        source = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    compiled = mlirpipe.compile(source, (x,))
    assert_same(compiled(x), eager(x))
    model.weight.mul_(2)
    twin, eager_twin = duplicate(compiled), copy.deepcopy(eager)
    for rows in (x, x[:3]):
        assert_same(twin(rows), eager_twin(rows))
    assert_same(compiled(x), eager(x))


STATEMENTS = [
    "self.{0}.add_(row)",
    "self.{0}.copy_(self.{1})",
    "self.{0}[0].copy_(self.{1}[1])",
    "self.{0}.t()[1:].mul_(0.5)",
    "self.{0} = self.{1} * 0.5 + row",
    "self.{0} -= row",
    "self.{0} = self.{0}.flip(0); self.{0}[0].copy_(row)",
    "self.{0} = self.{1}",
    "self.{0}, self.{1} = self.{1}, self.{0}",
    "self.{0}.data = self.{1} - row",
    "view = self.{0}[1]; self.{0}.sub_(1); out = out + view",
    "out = out + self.{0}.sum(0)",
    "self.h = row if self.h is None else self.h + row; out = out + self.h",
    "self.helper.log.append(row.sum()); self.helper.calls += 1",
    "self.helper.notes['{0}'] = self.{0} + row",
    "out = out + self.helper.tables.setdefault('steps', torch.arange(3.0))",
]
CARRIED = [
    "self.helper.past.append(row); out = out + self.helper.past[0]",
    "out = self.helper.tables['sum'] = out + self.helper.tables.get('sum', 0)",
    "self.helper.turns += 1; out = out * (self.helper.turns // 3)",
]
"""State in containers, which `mlirpipe.compile` must refuse."""


class Helper:
    """Dynamo would break its graph at a `SimpleNamespace`, and what ran before a break stays."""

    def __init__(self):
        self.log, self.notes, self.calls, self.tables, self.past, self.turns = [], {}, 0, {}, [], 0


def random_model(rng, carried):
    """A few statements for each of three flags, of which the first only reads."""
    lines = ["def forward(self, x, rows, flag):", " row = x.sum(0) * self.w"]
    lines.append(" out = row + self.a[0] * self.b[1]")
    for flag in (1, 2):
        chosen = rng.sample(STATEMENTS, 4) + [rng.choice(CARRIED)] * (carried and flag == 2)
        lines += [f" if flag == {flag}:", *(f"  {s.format(*rng.sample('abc', 2))}" for s in chosen)]
    source, scope = "\n".join([*lines, " return out + self.c[rows], self.d[1:]"]), {"torch": torch}
    print(source)
    exec(source, scope)
    model = module(scope["forward"], h=None, **{name: torch.randn(2, 3) for name in "abcd"})
    model.w = nn.Parameter(torch.randn(3))
    model.helper = Helper()
    return model


def change_weight(rng, *models):
    value = torch.randn(3)
    change = rng.choice(
        [
            lambda model: model.w.mul_(value),
            lambda model: model.load_state_dict({"w": value}, strict=False),
            lambda model: setattr(model, "w", nn.Parameter(value.clone())),
        ]
    )
    for model in models:
        change(model)


@pytest.mark.filterwarnings("ignore:mlirpipe is compiling")
@pytest.mark.parametrize("seed", slow_after(4, range(DRAWS)))
def test_random_stateful_modules(seed):
    way = WAYS[seed % len(WAYS)]
    """`compile` keeps its snapshot of the weights, and refuses rather than mix it with another."""
    rng, is_carried = random.Random(seed), seed // 3 % 2 == 1
    kinds = [(2, 0), (2, 1), (3, 2), (3, 0)]
    order = [kinds[0], *rng.sample(kinds * 2, 8), kinds[0]]
    calls = [(torch.randn(rows, 3), torch.randint(2, (2,)), flag) for rows, flag in order]
    model = random_model(rng, is_carried)
    eager, compiled, is_changed = copy.deepcopy(model), prepared(way, model, calls[0]), False
    with torch._dynamo.config.patch(recompile_limit=64):
        for position, (x, rows, flag) in enumerate(calls):
            if position > 4 and rng.random() < 0.4:
                change_weight(rng, model, *[eager] * (way != "compile"))
                is_changed = True
            if way == "compile" and is_carried and flag == 2:
                with pytest.raises(mlirpipe.Error, match=r"reads and assigns .*helper\."):
                    compiled(x, rows, flag)
                continue
            try:
                if rng.random() < 0.3:
                    with pytest.raises(IndexError):
                        compiled(x, rows + 2, flag)
                with poisoned():
                    actual = compiled(x, rows, flag)
            except mlirpipe.errors.InputError as error:
                assert way == "compile" and is_changed and "has changed" in str(error)
                continue
            expected = eager(x, rows, flag)
            assert_same(actual, expected)
            for name in ("log", "notes", "calls"):
                assert_same(getattr(model.helper, name), getattr(eager.helper, name))
            # Under Dynamo a view of a buffer is the model's own, and `compile` returns a copy.
            for result in (*actual, *expected * (way != "compile")):
                result.add_(1)
