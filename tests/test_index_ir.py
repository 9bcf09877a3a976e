"""Reading linalg as index IR and writing it back changes neither its values nor its locations."""

import ctypes

import pytest
import torch
from random_graphs import random_graph
from random_kernels import DRAWS
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine

import mlirpipe
from mlirpipe.compiler.whole_module import lower_whole
from mlirpipe.import_.capture.capture import capture
from mlirpipe.index_ir import function_writer, functions
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.runtime.program.arguments import Arguments


def read_then_write(module):
    for function in functions.entry_points(module):
        function_writer.replace_body(function, functions.read_function(function))


def run_as_plain_loops(module, inputs, like):
    """With no schedule, the index IR has no part in running it."""
    engine = ExecutionEngine(mlirpipe.Pipeline("mlirpipe-cpu-lower").run(module), opt_level=0)
    outputs = [torch.full_like(tensor, 77).contiguous() for tensor in like]
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, *outputs)]
    main = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.raw_lookup("main"))
    main((ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers)))
    return outputs


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_round_trip_keeps_the_values_and_a_second_changes_nothing(seed):
    graph = random_graph(1000 + seed)
    imported = lower_whole(capture(graph, Arguments.of(graph.inputs, {})))
    module, inputs = imported.module, [*graph.inputs, *imported.weights.values()]
    round_trip = mlirpipe.Pipeline(read_then_write)
    once = str(round_trip.run(round_trip.run(module)))
    assert str(round_trip.run(module)) == once
    expected = graph(*graph.inputs)
    actual = run_as_plain_loops(module, [x.contiguous() for x in inputs], expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "location",
    [
        '"net.fc"',
        '"model.py":12:4',
        '"model.py":12:4 to 13:9',
        '"é\\22"("model.py":1:2)',
        '"layer"("aten.mm"("model.py":3:0))',
        'callsite("inner.py":1:0 at "outer.py":2:0)',
        'fused<"why">["a", "b"]',
    ],
)
def test_an_op_keeps_the_location_that_it_came_with(location):
    text = f"""func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {{
      %0 = linalg.matmul ins(%x, %x : tensor<4x4xf32>, tensor<4x4xf32>)
        outs(%x : tensor<4x4xf32>) -> tensor<4x4xf32> loc({location})
      %1 = math.exp %0 : tensor<4x4xf32> loc("other")
      return %1 : tensor<4x4xf32>
    }}"""
    module = ir.Module.parse(text, new_context())
    (before,) = (op.location for op in walk(module, "linalg.matmul"))
    mlirpipe.Pipeline("mlirpipe-fuse,mlirpipe-outline-kernels").run(module)
    assert [op.location for op in walk(module, "linalg.matmul")] == [before]
    assert [str(op.location) for op in walk(module, "math.exp")] == ['loc("other")']
    mlirpipe.Pipeline("mlirpipe-cpu-schedule").run(module)
    assert {str(op.location) for op in walk(module, "math.fma", "vector.fma")} == {str(before)}
