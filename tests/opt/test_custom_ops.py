"""`mlirpipe.custom_op`, and functions that are taken as their authors wrote them."""

import re
from pathlib import Path

import pytest
import torch
from eager import assert_same, poisoned
from torch import nn

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture.patches import autograd_cache

BODIES = Path(__file__).parent / "bodies"
EMULATED = {"target": "sm_80", "emulate": True}
TARGETS = pytest.mark.parametrize("options", [{}, EMULATED], ids=["cpu", "gpu"])

SCALE = """
func.func @scale(%x: tensor<?xf32>) -> tensor<?xf32> {
  %factor = arith.constant FACTOR : f32
  %y = linalg.map ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) (%item: f32, %old: f32) {
    %scaled = arith.mulf %item, %factor : f32
    linalg.yield %scaled : f32
  }
  return %y : tensor<?xf32>
}"""
HALVES = """
func.func private @shifted(%x: tensor<?xf32>, %n: index, %by: i32) -> tensor<?xf32> {
  %number = arith.sitofp %by : i32 to f32
  %all = tensor.splat %number[%n] : tensor<?xf32>
  %sum = arith.addf %x, %all : tensor<?xf32>
  return %sum : tensor<?xf32>
}
func.func @halves(%x: tensor<?xf32> {mlirpipe.shape = "[2*s0]"}, %by: i32,
                  %n: index {mlirpipe.size = "s0"}) -> (tensor<?xf32>, tensor<?xf32>) {
  %exp = math.exp %x : tensor<?xf32>
  %low = tensor.extract_slice %exp[0] [%n] [1] : tensor<?xf32> to tensor<?xf32>
  %high = tensor.extract_slice %exp[%n] [%n] [1] : tensor<?xf32> to tensor<?xf32>
  %more = call @shifted(%high, %n, %by) : (tensor<?xf32>, index, i32) -> tensor<?xf32>
  return %low, %more : tensor<?xf32>, tensor<?xf32>
}"""
SQUARES = """
func.func private @squares(%x: tensor<16xf32>) -> tensor<16xf32> MARKS {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<16xf32>
  %v = vector.transfer_read %x[%c0], %zero {in_bounds = [true]} : tensor<16xf32>, vector<16xf32>
  %q = arith.mulf %v, %v : vector<16xf32>
  %r = vector.transfer_write %q, %empty[%c0] {in_bounds = [true]} : vector<16xf32>, tensor<16xf32>
  return %r : tensor<16xf32>
}
func.func @main(%x: tensor<16xf32>) -> tensor<16xf32> {
  %squares = call @squares(%x) : (tensor<16xf32>) -> tensor<16xf32>
  %r = arith.addf %squares, %x : tensor<16xf32>
  return %r : tensor<16xf32>
}"""


def weighted_mean(x, w):
    return (x * w[..., None]).sum(1) / w.sum(1, keepdim=True)


@pytest.fixture(scope="module")
def pool():
    op = mlirpipe.custom_op("custom::pool", Path(__file__).parents[2] / "examples/pool.mlir")

    def backward(ctx, grad):
        x, w, mean = ctx.saved_tensors
        grad = (grad / w.sum(1, keepdim=True))[:, None]
        return grad * w[..., None], (grad * (x - mean[:, None])).sum(2)

    op.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output)
    )
    return op


@pytest.fixture(scope="module")
def axpy():
    return mlirpipe.custom_op("custom::axpy", str(BODIES / "vector_axpy.mlir"))


@pytest.fixture(scope="module")
def reverse():
    return mlirpipe.custom_op("custom::reverse", BODIES / "gpu_reverse.mlir")


def sequences(batch, length, width):
    return torch.randn(batch, length, width), torch.rand(batch, length) + 0.1


def assert_computes(function, reference, *args):
    with poisoned():
        actual = function(*args)
    assert_same(actual, reference(*args))


def test_linalg_runs_in_eager_at_any_size_and_layout(pool):
    for shape in ((3, 7, 19), (1, 1, 1), (2, 70, 8)):
        assert_computes(pool, weighted_mean, *sequences(*shape))
    x, w = sequences(5, 5, 5)
    assert_computes(pool, weighted_mean, x.permute(2, 0, 1), w[:1].expand(5, 5))
    assert pool(*sequences(0, 3, 4)).shape == (0, 4)
    torch.library.opcheck(pool, sequences(2, 3, 4), test_utils=["test_schema", "test_faketensor"])


@TARGETS
def test_linalg_is_fused_and_saved_with_run_time_sizes(pool, options, tmp_path):
    def model(x, w, pool=weighted_mean):
        return pool(x, w).relu() + 1

    def ours(x, w):
        return model(x, w, pool)

    args = sequences(3, 7, 19)
    compiled = mlirpipe.compile(ours, args, dynamic_shapes=True, fallback=False, **options)
    assert any({"arith.divf", "arith.maximumf"} <= set(k.ir().split()) for k in compiled.kernels)
    (record,) = (op for op in compiled.summary.records if op.op == "custom.pool.default")
    assert str(record.flops) == "2*s0*s1*s2 + s0*s2 + s0*s1"
    compiled.save(tmp_path / "pool.mlp")
    loaded = mlirpipe.load(tmp_path / "pool.mlp", emulate=bool(options))
    for shape in ((3, 7, 19), (2, 33, 5)):
        assert_computes(loaded, model, *sequences(*shape))


def test_a_result_may_declare_its_shape():
    op = mlirpipe.custom_op(
        "custom::negated",
        """func.func @f(%x: memref<?xf32>, %negate: i1)
            -> (memref<?xf32> {mlirpipe.shape = "[s0]"}) {
          %c0 = arith.constant 0 : index
          %n = memref.dim %x, %c0 : memref<?xf32>
          %y = memref.alloc(%n) : memref<?xf32>
          linalg.negf ins(%x : memref<?xf32>) outs(%y : memref<?xf32>)
          %picked = scf.if %negate -> memref<?xf32> {
            scf.yield %y : memref<?xf32>
          } else {
            scf.yield %x : memref<?xf32>
          }
          return %picked : memref<?xf32>
        }""",
    )
    for negate in (True, False):
        assert_computes(op, lambda x, negate: -x if negate else x, torch.randn(11), negate)


@pytest.mark.slow
def test_linalg_is_tuned_under_its_scope(pool, tmp_path):
    class Pool(nn.Module):
        def forward(self, x):
            return pool(x, x[..., 0].exp())

    model, args, database = nn.Sequential(Pool()), (torch.randn(4, 9, 32),), tmp_path / "t.db"
    mlirpipe.tune(model, args, trials=2, database=database)
    compiled = mlirpipe.compile(model, args, database=database, fallback=False)
    assert {kernel.scopes for kernel in compiled.kernels} == {("0",)}
    assert any("transform.tune.knob" in kernel.schedule for kernel in compiled.kernels)
    assert_computes(compiled, lambda x: weighted_mean(x, x[..., 0].exp()), *args)


def test_it_trains_in_eager_and_under_torch_compile(pool):
    compiled = torch.compile(pool, backend="mlirpipe", dynamic=True, options={"fallback": False})
    for shape in ((3, 7, 19), (2, 4, 6)):
        args = [each.requires_grad_() for each in sequences(*shape)]
        expected = torch.autograd.grad(weighted_mean(*args).square().sum(), args)
        for function in (pool, compiled):
            assert_same(torch.autograd.grad(function(*args).square().sum(), args), expected)


def test_numbers_several_results_and_a_declared_shape():
    halves = mlirpipe.custom_op("custom::halves", "\ufeff" + HALVES.replace("\n", "\r\n"))

    def expected(x):
        return x.exp().chunk(2)[0], x.exp().chunk(2)[1] + len(x)

    def model(x):
        return halves(x, x.shape[0])

    compiled = mlirpipe.compile(model, (torch.randn(10),), dynamic_shapes=True, fallback=False)
    assert sum(kernel.ir().count("math.exp") for kernel in compiled.kernels) == 1
    for function in (model, compiled):
        for size in (10, 38):
            assert_computes(function, expected, torch.randn(size))
    with pytest.raises(InputError, match=re.escape("shape [2*s0] (s0 is 2), not [5]")):
        model(torch.randn(5))


@TARGETS
def test_the_vector_dialect_is_one_kernel_as_written(axpy, options):
    def model(x, y, axpy=lambda a, x, y: a * x + y):
        return axpy(0.5, x.T, y.relu()) * 2

    def ours(x, y):
        return model(x, y, axpy)

    compiled = mlirpipe.compile(ours, (torch.randn(19, 3), torch.randn(3, 19)), **options)
    (kernel,) = (each for each in compiled.kernels if each.name == "axpy_0")
    assert "vector.fma" in kernel.ir("scheduled")
    assert {op.op: op.flops for op in compiled.summary.records}["custom.axpy.default"] == 114
    for rows, columns in ((3, 19), (5, 2)):
        for function in (ours, compiled):
            assert_computes(function, model, torch.randn(columns, rows), torch.randn(rows, columns))
    assert not any(summary.fallbacks for summary in mlirpipe.summaries()[-2:])


def test_repeated_layers_call_both_kinds_of_body(pool, axpy, tmp_path):
    class Layer(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            return x + self.axpy(2.0, self.pool(y, y[..., 0].exp()), y[:, 0])[:, None]

    model, x = nn.Sequential(*(Layer(8, 8) for _ in range(5))), torch.randn(2, 3, 8)
    Layer.pool, Layer.axpy = pool, axpy
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    assert compiled.profile(x).by_kernel()["axpy_0"].calls == 5
    assert "vector.fma" in str(mlirpipe.import_model(model, (x,)))
    Layer.pool, Layer.axpy = staticmethod(weighted_mean), staticmethod(lambda a, x, y: a * x + y)
    with torch.no_grad():
        assert_computes(compiled, model, x)


def test_the_gpu_dialect_is_launched_as_written(reverse):
    def model(x):
        return reverse(x + 1, 3.0)

    def expected(x):
        return (x + 1).flip(1) * 3

    options = {"fallback": False, **EMULATED}
    x, on_gpu = torch.randn(5, 32), torch.compile(model, backend="mlirpipe", options=options)
    on_cpu = mlirpipe.compile(model, (x,))
    assert "written for a GPU" in on_cpu.summary.fallbacks[0].reason
    for function in (model, on_cpu, on_gpu):
        assert_computes(function, expected, x)
    assert_computes(model, expected, torch.randn(1, 32))


@pytest.mark.parametrize("marks", ["", "attributes {mlirpipe.kernel, mlirpipe.scheduled}"])
def test_a_module_may_hold_vector_code(marks, tmp_path):
    (path := tmp_path / "squares.mlir").write_text(SQUARES.replace("MARKS", marks))
    op, compiled = mlirpipe.custom_op("custom::squares", path), mlirpipe.compile(path)
    assert len(compiled.kernels) == (2 if marks else 1)
    for function in (compiled, mlirpipe.compile(op, (torch.randn(16),), fallback=False)):
        assert_computes(function, lambda x: x * x + x, torch.randn(16))


def test_a_buffer_on_the_stack_lasts_from_loop_to_loop():
    source = """func.func @reversed(%x: memref<64xf32>) -> memref<64xf32> {
      %kept = memref.alloca() : memref<64xf32>
      %spare = memref.alloc() : memref<64xf32>
      %out = memref.alloc() : memref<64xf32>
      scf.forall (%i) in (64) {
        %item = memref.load %x[%i] : memref<64xf32>
        memref.store %item, %kept[%i] : memref<64xf32>
      }
      memref.copy %kept, %spare : memref<64xf32> to memref<64xf32>
      affine.for %i = 0 to 64 {
        %item = affine.load %spare[63 - %i] : memref<64xf32>
        affine.store %item, %out[%i] : memref<64xf32>
      }
      memref.dealloc %spare : memref<64xf32>
      return %out : memref<64xf32>
    }"""
    op = mlirpipe.custom_op("custom::reversed", source)
    for function in (op, mlirpipe.compile(op, (torch.randn(64),), fallback=False, **EMULATED)):
        assert_computes(function, lambda x: x.flip(0), torch.randn(64))


def test_the_manuals_kernel_adds_whole_vectors():
    page = (Path(__file__).parents[2] / "docs/custom-ops.md").read_text(encoding="utf-8")
    add = mlirpipe.custom_op("custom::add", re.search(r"(?s)```mlir\n(.*?)```", page)[1])
    assert_computes(add, torch.add, torch.randn(40), torch.randn(40))
    for sizes in ((40, 32), (12, 12)):
        with pytest.raises(InputError, match="must have the shape"):
            add(*map(torch.randn, sizes))


def test_an_edited_body_is_never_served_from_a_cache(program_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    monkeypatch.setattr(autograd_cache, "FEWEST_NODES", 0)

    def model(x):
        return torch.ops.custom.scale(x) + 1

    x, path, earlier = torch.randn(9), tmp_path / "scale.mlir", []
    traced = torch.compile(model, backend="mlirpipe")
    for factor in (2.0, 3.0, 2.0):
        if len(earlier) == 2:  # The first body's programs are found again.
            monkeypatch.setattr(variants, "build_program", None)
        path.write_text(SCALE.replace("FACTOR", str(factor)))
        mlirpipe.custom_op("custom::scale", path)
        earlier.append(mlirpipe.compile(model, (x,)))
        for function in (model, traced, earlier[-1]):
            assert_same(function(x), x * factor + 1)
    with pytest.raises(InputError, match="'custom::scale' has changed since"):
        earlier[1](torch.randn(4))


def test_an_op_that_torch_defines_again_loses_its_body():
    mlirpipe.custom_op("custom::replaced", SCALE.replace("FACTOR", "2.0"))
    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op("custom::replaced", torch.neg, mutates_args=(), schema=schema)
    op.register_fake(torch.empty_like)
    assert_computes(mlirpipe.compile(op, (torch.randn(3),)), torch.neg, torch.randn(3))


def test_an_op_may_be_defined_by_a_decomposition():
    @torch.library.custom_op("custom::swiglu", mutates_args=())
    def swiglu(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return x * nn.functional.silu(gate)

    swiglu.register_fake(lambda x, gate: torch.empty_like(x))
    decomposition = torch._decomp.register_decomposition(torch.ops.custom.swiglu.default)
    decomposition(lambda x, gate: x * nn.functional.silu(gate))
    args = torch.randn(9), torch.randn(9)
    assert_computes(mlirpipe.compile(swiglu, args, fallback=False), swiglu, *args)


def test_bad_arguments_are_named_and_leave_the_op_usable(pool):
    x, w = sequences(2, 3, 4)
    for args, message in (
        ((x.double(), w), "argument 0 must be float32, not float64"),
        ((x, w[0]), "argument 1 must have the shape [s0, s1], not [3]"),
        ((x, w[:, :2]), "must have the shape [s0, s1] (s0 is 2 and s1 is 3), not [2, 2]"),
        ((x[:, :0], w[:, :0]), "its dimension 1 must be at least 1"),
    ):
        with pytest.raises(InputError, match=f"custom::pool: .*{re.escape(message)}"):
            pool(*args)
    with pytest.raises(mlirpipe.Error, match="custom::pool: argument 1 must have the shape"):
        mlirpipe.compile(pool, (x, w[:, :2]))
    assert_computes(pool, weighted_mean, x, w)


def function_of(kind, *lines, result=None):
    head = f"func.func @f(%x: {kind}) -> {result or kind} {{"
    return "\n".join([head, "%c0 = arith.constant 0 : index", *lines, "}"])


BUFFER, TENSOR = "memref<?xf32>", "tensor<?xf32>"
BAD_SOURCES = [
    (SCALE, "expected attribute value", 3),
    (function_of(TENSOR, f"return %y : {TENSOR}"), "undeclared SSA value", 3),
    ("func.func @f(%x: tensor<4xf32>) {\n return\n}", "returns a result", 1),
    (SCALE.replace("FACTOR", "2.0") + HALVES, "exactly one function", 16),
    (function_of("tensor<4xui8>", "return %x : tensor<4xui8>"), "ui8 is not supported", 1),
    (
        function_of(TENSOR, f"%y = tosa.abs %x : ({TENSOR}) -> {TENSOR}", f"return %y : {TENSOR}"),
        "tosa.abs: this op is not supported",
        3,
    ),
    (
        function_of(BUFFER, f"memref.copy %x, %x : {BUFFER} to {BUFFER}", f"return %x : {BUFFER}"),
        "writes to an argument",
        3,
    ),
    (
        function_of(
            "memref<1xi64>",
            "%item = memref.load %x[%c0] : memref<1xi64>",
            "%n = arith.index_cast %item : i64 to index",
            f"%y = memref.alloc(%n) : {BUFFER}",
            f"return %y : {BUFFER}",
            result=BUFFER,
        ),
        "does not follow from its ops: declare it",
        1,
    ),
    (
        (BODIES / "vector_axpy.mlir")
        .read_text()
        .replace("-> memref<?x?xf32>", '-> (memref<?x?xf32> {mlirpipe.shape = "[s1, s0]"})'),
        "result 0 has the shape [s0, s1], not [s1, s0]",
        2,
    ),
    (HALVES.replace("[2*s0]", "[2*n]"), "'[2*n]' is not a size", 8),
    (HALVES.replace("[2*s0]", "[2*s0*s0]"), "no argument has a dim from which s0", 8),
]


@pytest.mark.parametrize(("source", "message", "line"), BAD_SOURCES, ids=range(len(BAD_SOURCES)))
def test_bad_source_is_a_located_error(source, message, line):
    with pytest.raises(CompileError, match=rf"{re.escape(message)}.*at <custom::bad>:{line}\)"):
        mlirpipe.custom_op("custom::bad", source)
    assert not hasattr(torch.ops.custom, "bad")


def test_a_bad_name_or_path_is_an_input_error():
    with pytest.raises(InputError, match="must be like 'mylib::rope'"):
        mlirpipe.custom_op("rope", HALVES)
    with pytest.raises(InputError, match=r"cannot read 'missing\.mlir'"):
        mlirpipe.custom_op("custom::missing", "missing.mlir")
