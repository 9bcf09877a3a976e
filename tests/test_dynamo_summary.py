"""`mlirpipe.dynamo_summary`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mlirpipe
from mlirpipe.import_.capture import dynamo_summary


def scaled(x, mode):
    return x * len(mode)


def branching(x):
    y = x + 1
    return y * 2 if y.sum() > 0 else y


def test_it_gives_each_graphs_reason_and_what_stays_in_eager():
    torch._dynamo.reset()
    dynamo_summary._graphs.clear()
    x = torch.ones(3)
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled = torch.compile(scaled, backend="mlirpipe")
        for mode in ("a", "bb"):
            compiled(x, mode)
        assert not mlirpipe.dynamo_summary().over_limit
        assert compiled(x, "ccc").tolist() == [3, 3, 3]
        torch.compile(branching, backend="mlirpipe")(x)
    summary = mlirpipe.dynamo_summary()
    first, second, third, resumed = (graph.reason for graph in summary.graphs)
    assert first == third == "its first call" and "mode" in second and "graph break" in resumed
    assert [each.name for each in summary.over_limit] == ["scaled"]
    (graph_break,) = summary.graph_breaks
    assert graph_break.source == f"{__file__}:{branching.__code__.co_firstlineno + 2}"
    assert "Graphs: 4\n  scaled at " in str(summary) and "recompile_limit" in str(summary)


def test_a_compile_that_dynamo_starts_again_is_one_graph():
    torch._dynamo.reset()
    dynamo_summary._graphs.clear()
    norm = torch.nn.Sequential(torch.nn.LayerNorm(4)).requires_grad_(False)
    torch.compile(lambda x: norm(x), backend="mlirpipe", dynamic=True)(torch.randn(3, 4))
    assert len(mlirpipe.dynamo_summary().graphs) == 1


def test_a_summary_says_when_its_graph_is_only_a_part_of_the_call():
    def untraceable(x):
        torch._dynamo.graph_break()
        return x.sin()

    def looping(x):
        for _ in range(2):
            x = scaled(checkpoint(untraceable, x, use_reentrant=False), "ab")
        return x

    torch._dynamo.reset()
    x = torch.ones(3, requires_grad=True)
    with pytest.warns(UserWarning, match="nothing of a checkpointed function.*test_dynamo_summary"):
        torch.compile(looping, backend="mlirpipe")(x)
    part = mlirpipe.summaries()[-1]
    assert "only a part of the call.\nNot counted: what runs in eager in looping at" in str(part)
    assert "graph_break" in part.left_out[0]
    assert mlirpipe.dynamo_summary().skipped[-1].name == "looping"
    torch.compile(branching, backend="mlirpipe")(x)
    assert all("branching" in each.left_out[0] for each in mlirpipe.summaries()[-2:])
    torch.compile(torch.nn.Sequential(torch.nn.Tanh()), backend="mlirpipe")(x)
    assert not mlirpipe.summaries()[-1].left_out
