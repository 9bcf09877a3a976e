"""How the tiles of a kernel's blocks are dealt among threads."""

import ctypes

import pytest
import torch
from eager import assert_same, poisoned
from torch.export import Dim

import mlirpipe
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.program.plan import CPU_ENTRY
from mlirpipe.sizes import value_of

BLOCK, TILE, PANEL, PANELS = 20, 2, 16, 3
BIAS = torch.randn(PANELS * PANEL)


def model(x):
    return x + BIAS


@pytest.fixture(scope="module")
def in_blocks():
    def schedule(s):
        block, _ = s.tile_parallel(s.stage(), [BLOCK, PANEL])
        s.vectorize(s.tile_parallel(block, [TILE, 0])[0], lanes=8)
        s.clean_up()

    stage = mlirpipe.register_schedule(schedule)
    pipeline = mlirpipe.Pipeline.default().insert_before("mlirpipe-cpu-schedule", stage)
    args = (torch.randn(50, PANELS * PANEL),)
    return mlirpipe.compile(model, args, dynamic_shapes=({0: Dim("rows")},), pipeline=pipeline)


def iterations(compiled, rows):
    """Asked to do none of them, a kernel counts them."""
    (plan,) = compiled._first.program.plans
    ((step,), (code,)) = plan.steps, plan.kernels.values()
    words = [0] * (len(step.slots) + 1) + [value_of(size, [rows]) for size in step.sizes]
    kernel, table = linker().load(code.code), (ctypes.c_int64 * len(words))(*words)
    entry = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(kernel[CPU_ENTRY])
    return entry(ctypes.addressof(table), 0, 0, 0, 0)


def test_every_row_is_done_however_short_the_last_block(in_blocks):
    for rows in range(1, 5 * BLOCK):
        x = torch.randn(rows, PANELS * PANEL)
        with poisoned():
            assert_same(in_blocks(x), model(x))


@pytest.mark.parametrize(
    ("rows", "blocks", "tiles"), [(7, 1, 4), (21, 2, 6), (40, 2, 10), (43, 3, 8)]
)
def test_a_short_last_block_is_evened_out_with_the_others(in_blocks, rows, blocks, tiles):
    assert iterations(in_blocks, rows) == blocks * PANELS * tiles
