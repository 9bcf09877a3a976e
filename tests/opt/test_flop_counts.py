"""`count_flops` and `count_bytes`. The rules for each kind of op are tested with lit."""

import pytest
import sympy
from torch_mlir import ir

from mlirpipe import Pipeline, count_flops
from mlirpipe.errors import InputError
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.passes.flops import count_bytes

MATMUL = """
func.func @f(%a: tensor<Mx8xf16>, %b: tensor<8x6xf16>, %c: tensor<Mx6xf32>) -> tensor<Mx6xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<Mx8xf16>, tensor<8x6xf16>)
    outs(%c : tensor<Mx6xf32>) -> tensor<Mx6xf32>
  return %0 : tensor<Mx6xf32>
}
"""
TILE = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %op = transform.structured.match ops{["linalg.matmul"]} in %root
      : (!transform.any_op) -> !transform.any_op
    %tile, %loops:3 = transform.structured.tile_using_for %op tile_sizes [4, 4, 3]
      : (!transform.any_op)
      -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
    transform.yield
  }
}
"""
BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries}"


def parse(text):
    return ir.Module.parse(text, new_context())


@pytest.mark.parametrize("rows", [10, "?"])
@pytest.mark.parametrize(
    "stages",
    [
        [],
        ["linalg-generalize-named-ops"],
        [TILE],
        [BUFFERIZE, "convert-linalg-to-loops"],
        [BUFFERIZE, "convert-linalg-to-affine-loops"],
        [TILE, BUFFERIZE, "convert-linalg-to-parallel-loops"],
    ],
    ids=range(6),
)
def test_scheduling_does_not_change_the_count(stages, rows):
    flops = count_flops(Pipeline(stages).run(parse(MATMUL.replace("M", str(rows)))))
    if rows == "?":
        (symbol,) = flops.free_symbols
        assert symbol.name == "arg0_dim0"
        flops = int(flops.subs(symbol, 10).doit())
    assert type(flops) is int
    assert flops == 2 * 10 * 8 * 6


@pytest.mark.parametrize("rows", [37, "?"])
def test_ragged_tiles_inside_ragged_tiles(rows):
    outer, inner = TILE.replace("4, 4, 3", "16, 5, 7"), TILE.replace("4, 4, 3", "3, 2, 2")
    flops = count_flops(Pipeline(outer, inner).run(parse(MATMUL.replace("M", str(rows)))))
    if rows == "?":
        flops = flops.subs(*flops.free_symbols, 37).doit()
    assert flops == 2 * 37 * 8 * 6


def test_a_triangular_loop_of_a_run_time_length():
    module = parse("""
    func.func @f(%x: f32, %n: index) {
      affine.for %i = 0 to %n {
        affine.for %j = 0 to affine_map<(i) -> (i)>(%i) {
          %0 = arith.negf %x : f32
        }
      }
      return
    }""")
    (n,) = count_flops(module).free_symbols
    assert (n.name, count_flops(module).subs(n, 10)) == ("arg1", 45)


def test_a_chain_of_ops_deeper_than_the_stack():
    kind = "tensor<?xf32>"
    chain = (f"%x{n + 1} = tensor.insert %v into %x{n}[%i] : {kind}\n" for n in range(2000))
    head = f"func.func @f(%x0: {kind}, %v: f32, %i: index)"
    module = parse(f"{head} {{ {''.join(chain)} %0 = math.exp %x2000 : {kind}\n return }}")
    assert str(count_flops(module)) == "arg0_dim0"


def test_dynamic_sizes_are_traced_through_reshapes():
    module = parse("""
    func.func @f(%x: tensor<?x4xf32>, %n: index) {
      %flat = tensor.collapse_shape %x [[0, 1]] : tensor<?x4xf32> into tensor<?xf32>
      %zero = arith.constant 0.0 : f32
      %padded = tensor.pad %flat low[1] high[%n] {
      ^bb0(%i: index):
        tensor.yield %zero : f32
      } : tensor<?xf32> to tensor<?xf32>
      %both = tensor.concat dim(0) %padded, %flat : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      %0 = math.exp %both : tensor<?xf32>
      return
    }""")
    assert isinstance(count_flops(module), sympy.Expr)
    assert str(count_flops(module)) == "8*arg0_dim0 + arg1 + 1"


def test_reshape_as_torch_mlir_writes_it():
    module = parse("""
    func.func @f(%x: tensor<?x4xf32>) {
      %c0 = arith.constant 0 : index
      %zero = arith.constant 0 : i64
      %two = arith.constant 2 : i64
      %dim = tensor.dim %x, %c0 : tensor<?x4xf32>
      %rows = arith.index_cast %dim : index to i64
      %inferred = arith.cmpi slt, %rows, %zero : i64
      %given = arith.select %inferred, %two, %rows : i64
      %twice = arith.muli %given, %two : i64
      %shape = tensor.from_elements %twice, %two : tensor<2xi64>
      %y = tensor.reshape %x(%shape) : (tensor<?x4xf32>, tensor<2xi64>) -> tensor<?x?xf32>
      %0 = math.exp %y : tensor<?x?xf32>
      return
    }""")
    assert str(count_flops(module)) == "4*arg0_dim0"


def test_module_counts_a_callee_once_for_each_call():
    module = parse("""
    func.func @leaf(%x: f32) {
      %0 = arith.addf %x, %x : f32
      return
    }
    func.func @main(%x: f32) {
      call @leaf(%x) : (f32) -> ()
      call @leaf(%x) : (f32) -> ()
      call @leaf(%x) : (f32) -> ()
      return
    }""")
    before = str(module)
    assert count_flops(module) == 3
    assert count_flops(walk(module, "func.call")[0]) == 1
    assert str(module) == before


def test_unknown_is_none():
    module = parse("func.func private @g()\nfunc.func @f() { call @g() : () -> ()\n return }")
    assert count_flops(module) is None
    assert [count_flops(function) for function in module.body] == [None, None]


def test_bytes():
    module = parse(MATMUL.replace("M", "10"))
    inputs, output = 2 * (10 * 8 + 8 * 6), 4 * 10 * 6
    assert count_bytes(walk(module, "linalg.matmul")[0]) == inputs + output
    assert count_bytes(module) == inputs + 2 * output


def test_rejects_what_is_not_ir():
    with pytest.raises(InputError, match="but got str"):
        count_flops(MATMUL)
