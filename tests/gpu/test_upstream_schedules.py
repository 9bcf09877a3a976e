"""Schedules of upstream's transform ops. The lowering finishes what they leave, or says why not."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from emulated import check
from random_kernels import randn

import mlirpipe
from mlirpipe.errors import CompileError
from mlirpipe.records.database import Database

ONE = ": (!transform.any_op) -> !transform.any_op"
TWO = ": (!transform.any_op) -> (!transform.any_op, !transform.any_op)"
BLOCKS = "(mapping = [#gpu.block<y>, #gpu.block<x>])"
THREADS = "(mapping = [#gpu.thread<y>, #gpu.thread<x>])"
TILE = "transform.structured.tile_using_forall"

MATMUL_TO_BLOCKS = f"""
  %matmul = transform.structured.match ops{{["linalg.matmul"]}} in %root {ONE}
  %tile, %blocks = {TILE} %matmul tile_sizes [16, 16] {BLOCKS} {TWO}"""
FUSE_FILL = f"""
  %fill = transform.structured.match ops{{["linalg.fill"]}} in %root {ONE}
  %fused, %around = transform.structured.fuse_into_containing_op %fill into %blocks
    : (!transform.any_op, !transform.any_op) -> (!transform.any_op, !transform.any_op)"""
TILE_K = f"%step, %loop = transform.structured.tile_using_for %tile tile_sizes [0, 0, 8] {TWO}"
TO_THREADS = f"""
  %inner = transform.structured.match ops{{["linalg.matmul"]}} in %root {ONE}
  %own, %threads = {TILE} %inner tile_sizes [2, 4] {THREADS} {TWO}"""
VECTORIZE = "transform.structured.vectorize %own : !transform.any_op"
BUFFERIZE = f"""
  %before = transform.structured.match attributes {{mlirpipe.kernel}} in %root {ONE}
  transform.apply_patterns to %before {{ transform.apply_patterns.canonicalization }}
    : !transform.any_op
  transform.apply_cse to %before : !transform.any_op
  transform.structured.eliminate_empty_tensors %before : !transform.any_op
  %module = transform.bufferization.one_shot_bufferize layout{{IdentityLayoutMap}} %root
    {{bufferize_function_boundaries = true}} {ONE}
  %kernel = transform.structured.match attributes {{mlirpipe.kernel}} in %module {ONE}
  transform.apply_cse to %kernel : !transform.any_op
  transform.apply_patterns to %kernel {{ transform.apply_patterns.canonicalization }}
    : !transform.any_op"""
LAUNCH = f"%launch = transform.gpu.map_forall_to_blocks %kernel generate_gpu_launch {ONE}"
MAP_THREADS = (
    f"%mapped = transform.gpu.map_nested_forall_to_threads %launch block_dims = [4, 8, 1] {ONE}"
)


def promote(options):
    return f"""
      %found = transform.structured.match ops{{["linalg.matmul"]}} in %root {ONE}
      %promoted = transform.structured.promote %found {{operands_to_promote = [0, 1]{options}}}
        {ONE}
    """


WORKGROUP = ", memory_space = #gpu.address_space<workgroup>"


def scheduled(*steps):
    on_tensors, bufferize, on_buffers = " ".join(steps).partition(BUFFERIZE)
    script = f"""module attributes {{transform.with_named_sequence}} {{
      transform.named_sequence @__transform_main(%root: !transform.any_op {{transform.consumed}}) {{
        {on_tensors} {bufferize} {on_buffers.replace("%root", "%module")}
        transform.yield
      }}
    }}"""
    return mlirpipe.Pipeline.default("sm_80").insert_before("mlirpipe-gpu-schedule", script)


def block_sizes(compiled):
    (code,) = compiled._first.program.plans[0].kernels.values()
    return [launch.block[0] * launch.block[1] for launch in code.launches]


def with_epilogue(a, b):
    return (a @ b).tanh()


@pytest.mark.parametrize(
    ("steps", "threads"),
    [
        ((), [128, 128, 128]),
        ((TO_THREADS,), [128, 32, 128]),
        ((FUSE_FILL, TILE_K, TO_THREADS, VECTORIZE), [128, 128]),
        ((TO_THREADS, BUFFERIZE, LAUNCH), [128, 1, 128]),
        ((TO_THREADS, BUFFERIZE, LAUNCH, MAP_THREADS), [128, 32, 128]),
        ((FUSE_FILL, TO_THREADS, BUFFERIZE, LAUNCH, MAP_THREADS), [32, 128]),
        ((TILE_K, BUFFERIZE, promote(""), TO_THREADS), [128, 128, 128]),
        ((TILE_K, BUFFERIZE, promote(WORKGROUP), TO_THREADS, LAUNCH, MAP_THREADS), [128, 32, 128]),
    ],
)
def test_a_fill_and_an_epilogue_that_the_schedule_leaves_are_finished(steps, threads):
    pipeline = scheduled(MATMUL_TO_BLOCKS, *steps)
    compiled, _ = check(with_epilogue, randn(32, 24) / 4, randn(24, 48) / 4, pipeline=pipeline)
    assert block_sizes(compiled) == threads


def test_ragged_tiles():
    pipeline = scheduled(MATMUL_TO_BLOCKS, FUSE_FILL, TILE_K, TO_THREADS)
    check(torch.matmul, randn(37, 21), randn(21, 19), pipeline=pipeline)


def test_a_loop_along_k_around_everything_runs_in_one_block():
    match = f'%tile = transform.structured.match ops{{["linalg.matmul"]}} in %root {ONE}'
    check(torch.matmul, randn(9, 21), randn(21, 19), pipeline=scheduled(match, TILE_K))


def test_a_heap_buffer_in_a_mapped_launch_is_a_located_error():
    steps = MATMUL_TO_BLOCKS, TILE_K, BUFFERIZE, promote(""), TO_THREADS, LAUNCH, MAP_THREADS
    with pytest.raises(CompileError, match="must be in workgroup memory") as raised:
        check(with_epilogue, randn(32, 24), randn(24, 48), pipeline=scheduled(*steps))
    assert re.search(r"test_upstream_schedules\.py:\d+", str(raised.value))


COPY_BY_FOURS = f"""
  %copies = transform.structured.match ops{{["linalg.copy"]}} in %root {ONE}
  %run, %copying = {TILE} %copies tile_sizes [1, 4]
    (mapping = [#gpu.thread<linear_dim_1>, #gpu.thread<linear_dim_0>]) {TWO}
  transform.structured.vectorize %run : !transform.any_op"""
CANONICALIZE = """transform.apply_patterns to %kernel { transform.apply_patterns.canonicalization }
  : !transform.any_op
  transform.apply_cse to %kernel : !transform.any_op"""
HOST = f'%host = transform.get_parent_op %mapped {{op_name = "func.func"}} {ONE}'
ASYNC = f"""{HOST}
  transform.apply_patterns to %host {{
    transform.apply_patterns.vector.cast_away_vector_leading_one_dim
    transform.apply_patterns.memref.fold_memref_alias_ops
  }} : !transform.any_op
  %async = transform.nvgpu.create_async_groups %host {{bypass_l1}} {ONE}"""
THROUGH_SHARED = (
    *(MATMUL_TO_BLOCKS, TILE_K, BUFFERIZE, promote(WORKGROUP + ", use_alloca"), CANONICALIZE),
    *(COPY_BY_FOURS, TO_THREADS, CANONICALIZE, LAUNCH, MAP_THREADS, ASYNC),
)


def test_promoted_tiles_are_copied_asynchronously():
    _, (step,) = check(torch.mm, randn(32, 24), randn(24, 48), pipeline=scheduled(*THROUGH_SHARED))
    assert step.counts.async_requests


def test_an_asynchronous_copy_of_misaligned_rows_is_an_error():
    with pytest.raises(CompileError, match=r"needs aligned runs of 4 elements, but here .* 50"):
        check(
            lambda a, b: a @ b[:, :48],
            *(randn(32, 24), randn(24, 50)),
            pipeline=scheduled(*THROUGH_SHARED),
        )


def test_masked_vectors_must_hold_a_whole_ragged_tile():
    def run(sizes):
        masked = f"transform.structured.vectorize %own vector_sizes {sizes} : !transform.any_op"
        pipeline = scheduled(MATMUL_TO_BLOCKS, TILE_K, TO_THREADS, masked)
        check(torch.mm, randn(19, 16), randn(16, 21), pipeline=pipeline)

    run([2, 4, 8])
    with pytest.raises(CompileError, match="vector of 2 would drop elements of a tile of up to 4"):
        run([2, 2, 8])


def by_warps(k):
    return f"""
      %step, %loop = transform.structured.tile_using_for %tile tile_sizes [0, 0, {k}] {TWO}
      %own, %warps = {TILE} %step tile_sizes [16, 8]
        (mapping = [#gpu.warp<x>, #gpu.warp<y>]) {TWO}"""


MMA_SYNC = f"""
  %pieces = transform.structured.match ops{{["linalg.matmul"]}} in %root {ONE}
  transform.nvgpu.rewrite_matmul_as_mma_sync %pieces : (!transform.any_op) -> ()"""


def test_a_warp_shares_its_tile_among_its_lanes():
    pipeline = scheduled(MATMUL_TO_BLOCKS, FUSE_FILL, by_warps(8))
    check(with_epilogue, randn(37, 24) / 4, randn(24, 41) / 4, pipeline=pipeline)


@pytest.mark.parametrize(("dtype", "name", "k"), [(torch.float, "f32", 4), (torch.half, "f16", 16)])
def test_upstreams_rewrite_to_tensor_cores(dtype, name, k, tmp_path):
    kind, path = f"tensor<32x32x{name}>", tmp_path / "matmul.mlir"
    path.write_text(f"""func.func @main(%a: {kind}, %b: {kind}) -> {kind} {{
      %zero = arith.constant dense<0.0> : {kind}
      %c = linalg.matmul ins(%a, %b : {kind}, {kind}) outs(%zero : {kind}) -> {kind}
      return %c : {kind}
    }}""")
    args = tuple((randn(2, 32, 32) * 2).round().to(dtype))

    def run(*mapping):
        steps = MATMUL_TO_BLOCKS, FUSE_FILL, by_warps(k), BUFFERIZE, MMA_SYNC, *mapping
        compiled = mlirpipe.compile(path, target="sm_80", emulate=True, pipeline=scheduled(*steps))
        assert "mma.sync" in compiled.kernels[0].ir("ptx")
        assert torch.equal(compiled(*args), args[0] @ args[1])

    run()
    run(LAUNCH, MAP_THREADS.replace("4, 8, 1", "32, 2, 1"))
    with pytest.raises(CompileError, match="exactly 32 threads along x"):
        run(LAUNCH, MAP_THREADS.replace("4, 8, 1", "64, 2, 1"))


@mlirpipe.register_schedule("test-blocks-and-threads")
def blocks_and_threads(s):
    threads, width = s.knob("threads", [32, 64, 128]), s.knob("width", [1, 2, 4])
    tile, _ = s.tile_parallel(s.stage(), [threads * width], ["#gpu.block<x>"])
    s.tile_parallel(tile, [width], ["#gpu.thread<x>"])


@pytest.mark.slow
def test_a_python_schedule_with_mappings_is_tuned(tmp_path):
    pipeline = mlirpipe.Pipeline.default("sm_80").insert_before(
        "mlirpipe-gpu-schedule", blocks_and_threads
    )
    options = {"pipeline": pipeline, "database": tmp_path / "records.db"}
    report = mlirpipe.tune(torch.tanh, (randn(5000),), target="sm_80", trials=3, **options)
    assert len(Database(options["database"]).trials()) >= 3, report
    assert {trial.outcome for trial in Database(options["database"]).trials()} == {"ok"}
    check(torch.tanh, randn(5000), **options)


@pytest.mark.parametrize(
    "choices",
    [
        {"rows": 32, "columns": 64, "depth": 16, "stages": 4},
        pytest.param({"rows": 64, "columns": 32, "depth": 32, "stages": 3}, marks=pytest.mark.slow),
    ],
)
def test_the_examples_matmul_is_pipelined_on_tensor_cores_under_other_knobs(choices):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/upstream_gpu_matmul.py"))

    @mlirpipe.register_schedule(f"test-upstream-matmul-{choices['stages']}")
    def chosen(s):
        knob = s.knob
        s.knob = lambda name, options: knob(name, options, choices[name])
        example["upstream_matmul"](s)

    pipeline = mlirpipe.Pipeline.default("sm_80").insert_before("mlirpipe-gpu-schedule", chosen)
    args = (randn(64, 192) * 2).round(), (randn(192, 128) * 2).round()
    compiled, (step,) = check(torch.mm, *args, pipeline=pipeline)
    assert step.counts.mma_instructions
    assert re.search(rf"wait_group\s+{choices['stages'] - 1}", compiled.kernels[0].ir("ptx"))
