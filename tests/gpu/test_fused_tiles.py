"""Upstream's usual recipe: tile the last op to blocks and threads, and fuse the others into it."""

import re

import pytest
from emulated import check
from random_kernels import randn
from torch_mlir.dialects import transform
from torch_mlir.dialects.transform import structured

import mlirpipe
from mlirpipe.errors import CompileError


@mlirpipe.register_schedule("test-tile-and-fuse")
def tile_and_fuse(s, levels: str = "", fused: int = 0):
    """`levels` is like "block16/thread2". The matmul and its fill go into the first `fused`."""
    matmul, tile = s.parts(), s.stage()
    fill = structured.MatchOp(transform.AnyOpType.get(), s.function, ops=["linalg.fill"]).result
    loops = []
    for unit, size in re.findall(r"([a-z]+)(\d+)", levels):
        mapping = [] if unit == "none" else [f"#gpu.{unit}<y>", f"#gpu.{unit}<x>"]
        tile, loop = s.tile_parallel(tile, [int(size)] * 2, mapping)
        loops.append(loop)
    for loop in loops[:fused]:
        fusion = structured.FuseIntoContainingOp(matmul, loop)
        matmul = fusion.fused_op
        fill = structured.FuseIntoContainingOp(fill, fusion.new_containing_op).fused_op
    s.clean_up()


def run(levels, fused, rows=32, columns=32):
    stage = f"test-tile-and-fuse{{levels={levels} fused={fused}}}"
    pipeline = mlirpipe.Pipeline.default("sm_80").insert_before("mlirpipe-gpu-schedule", stage)
    args = randn(rows, 12) / 4, randn(12, columns) / 4
    compiled, _ = check(lambda a, b: (a @ b).tanh(), *args, pipeline=pipeline)
    (code,) = compiled._first.program.plans[0].kernels.values()
    return [launch.block[0] for launch in code.launches]


@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (21, 35)])
@pytest.mark.parametrize(
    ("levels", "fused", "threads"),
    [
        ("block16/thread2", 2, 64),
        ("block16/thread2", 1, 128),
        ("none16/none2", 2, 64),
        ("block16/warp8", 2, 128),
        ("block16/warp8/thread2", 2, 128),
    ],
)
def test_fused_tiles_are_one_launch_without_races(levels, fused, threads, rows, columns):
    # The trips of a ragged tile's loop are not constant, so it gets the default.
    assert run(levels, fused, rows, columns) == [threads if rows == 32 else 128]


def test_a_loop_for_which_no_threads_are_left_is_a_located_error():
    with pytest.raises(CompileError, match=r"gpu.thread<x>\] is left over") as raised:
        run("block16/thread4/thread2", 3)
    assert re.search(r"test_fused_tiles\.py:\d+", str(raised.value))
