"""Schedules of upstream's transform ops. The lowering finishes what they leave, or says why not."""

import re

import pytest
import torch
from emulated import check
from random_kernels import randn

import mlirpipe
from mlirpipe.errors import CompileError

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
