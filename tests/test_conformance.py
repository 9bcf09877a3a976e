"""A seeded sample of PyTorch's `op_db`, and random graphs, on the CPU and in the emulator."""

import random

import conformance
import pytest
import torch
from eager import poisoned
from random_graphs import random_graph

import mlirpipe

TARGETS = {"cpu": {"target": "cpu"}, "emulator": {"target": "sm_80", "emulate": True}}
MANUAL = conformance.MANUAL.read_text()


def assert_conforms(dtypes_by_op, target):
    """On the first of the samples that the manual was made with."""
    threads, options = torch.get_num_threads(), TARGETS[target]
    conformance.warm_up(**options)
    torch.set_num_threads(threads)
    results = {
        name: dict(conformance.run_isolated(name, dtypes, samples=1, **options))
        for name, dtypes in dtypes_by_op.items()
    }
    outcomes = [(name, *item) for name, by_dtype in results.items() for item in by_dtype.items()]
    assert not [case for case in outcomes if case[2][0] in conformance.FAILURES]
    assert not conformance.shortfalls(results, MANUAL)
    assert any(case[2][0] == "compiled" for case in outcomes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("target", "count"), [("cpu", 24), ("emulator", 8)])
def test_a_sample_of_op_db(target, count):
    rng = random.Random(count)
    names = rng.sample(sorted(conformance.OPS), count)
    assert_conforms({n: ["float32", rng.choice(conformance.DTYPES[1:])] for n in names}, target)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_op_that_the_manual_lists_needs_no_fallback():
    assert_conforms({name: ["float32"] for name in sorted(conformance.promised_ops(MANUAL))}, "cpu")


def test_the_manual_lists_the_ops_that_it_counts():
    listed = conformance.promised_ops(MANUAL)
    assert listed <= conformance.OPS.keys()
    assert len(listed) == conformance.promised_count(MANUAL, "float32")


def test_one_op_fewer_than_the_manual_says_is_a_failure():
    results = {
        name: dict.fromkeys(conformance.DTYPES, ("compiled", "")) for name in conformance.OPS
    }
    results["H"]["float32"] = "no kernel", ""
    page = conformance.page(results, samples=3)
    assert conformance.shortfalls(results, page) == []
    results["nn.functional.gelu"]["int32"] = "fell back", "why"
    (count,) = conformance.shortfalls(results, page)
    assert f"{len(results) - 1} ops need no fallback in int32" in count
    one = {"nn.functional.gelu": {"float32": ("fell back", "why")}}
    assert conformance.shortfalls(one, page) == ["nn.functional.gelu in float32: fell back: why"]


@pytest.mark.parametrize(
    ("target", "seed"),
    [*(("cpu", n) for n in range(20)), *(("emulator", n) for n in range(20, 28))],
)
def test_a_random_graph(target, seed):
    graph = random_graph(seed)
    compiled = mlirpipe.compile(graph, graph.inputs, fallback=False, **TARGETS[target])
    with poisoned():
        outputs = compiled(*graph.inputs)
    for actual, expected in zip(outputs, graph(*graph.inputs), strict=True):
        slack = 1e-4 * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=slack)
