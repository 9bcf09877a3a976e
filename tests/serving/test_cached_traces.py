"""Under `torch.compile`, a later start finds AOTAutograd's traces in PyTorch's own cache."""

import pytest
import torch
from eager import assert_near, poisoned
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.import_.capture.patches import autograd_cache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    monkeypatch.setattr(autograd_cache, "FEWEST_NODES", 0)


def start(model, **options):
    torch.compiler.reset()
    counters.clear()
    return torch.compile(model, backend="mlirpipe", **options)


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


class Counting(nn.Module):
    def __init__(self, name="linear"):
        super().__init__()
        self.name = name
        self.add_module(name, nn.Linear(8, 5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = getattr(self, self.name)(x) * torch.tensor([1.0, 2, 3, 4, 5]) + self.calls
        return y, y[1:].T


@torch.no_grad()
def test_a_later_start_neither_traces_nor_compiles(program_cache, monkeypatch):
    options = {"dynamic": True, "options": {"freeze": True}}
    model, twin = Counting(), Counting()
    twin.load_state_dict(model.state_dict())
    for is_later in (False, True):
        compiled = start(model, **options)
        for rows in (3, 7):
            x = torch.randn(rows, 8)
            with poisoned():
                actual = compiled(x)
            assert_near(actual, twin(x))
            assert actual[1]._base is actual[0]
        assert hits() == is_later
        monkeypatch.setattr(variants, "build_program", None)
    assert model.calls == 4


def test_a_training_step_is_found_with_its_backward_graph():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 1))
    for is_later in (False, True):
        x, compiled = torch.randn(2, 3, 7, 5), start(model)
        actual, expected = (
            torch.autograd.grad(run(x).square().sum(), model.parameters())
            for run in (compiled, model)
        )
        assert_near(actual, expected)
        assert hits() == is_later
    with pytest.raises((mlirpipe.Error, RuntimeError), match="double backward"):
        (first, *_) = torch.autograd.grad(compiled(x).sum(), model.parameters(), create_graph=True)
        first.sum().backward()


@torch.no_grad()
def test_another_models_scopes_are_not_served():
    for name in ("first", "second"):
        start(Counting(name))(torch.randn(3, 8))
        assert name in {op.scope for op in mlirpipe.summaries()[-1].records}


def test_an_edited_custom_op_is_traced_again():
    x = torch.randn(4)
    for factor in (2, 3):
        with torch.library._scoped_library("edited", "FRAGMENT") as library:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            assert_near(start(lambda x: torch.ops.edited.scale(x) + 1)(x), x * factor + 1)


def test_a_graph_that_cannot_be_stored_still_runs(caplog):
    def function(x):
        return x[x > 0].sum() * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for _ in range(2):
            assert_near(start(function)(x := torch.randn(9)), function(x))
    assert not hits()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_key_covers_a_checkpointed_function():
    x = torch.randn(4, requires_grad=True)
    for factor, is_known in ((2, False), (3, False), (2, True)):

        def function(x, factor=factor):
            return checkpoint(lambda x: (x * factor).sin(), x, use_reentrant=False).sum()

        assert_near(*(torch.autograd.grad(run(x), x) for run in (start(function), function)))
        assert hits() == is_known
