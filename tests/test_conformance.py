"""A seeded sample of PyTorch's `op_db`, and random graphs, on the CPU and in the emulator."""

import random

import conformance
import pytest
import torch
from eager import poisoned
from random_graphs import random_graph

import mlirpipe

TARGETS = {"cpu": {"target": "cpu"}, "emulator": {"target": "sm_80", "emulate": True}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("target", "count"), [("cpu", 40), ("emulator", 12)])
def test_a_sample_of_op_db(target, count):
    threads, rng, outcomes = torch.get_num_threads(), random.Random(count), {}
    conformance.warm_up(**TARGETS[target])
    torch.set_num_threads(threads)
    for name in rng.sample(sorted(conformance.OPS), count):
        dtypes = ["float32", rng.choice(conformance.DTYPES[1:])]
        for dtype, outcome in conformance.run_isolated(name, dtypes, samples=1, **TARGETS[target]):
            outcomes[name, dtype] = outcome
    assert not {case: found for case, found in outcomes.items() if found[0] in conformance.FAILURES}
    assert sum(found[0] == "compiled" for found in outcomes.values()) >= len(outcomes) / 3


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
