"""Users' schedules, some of whose candidates go wrong on purpose."""

import ctypes
import os
import time

import torch
from torch_mlir import ir
from torch_mlir.dialects import func

import mlirpipe
from mlirpipe.mlir.context import walk
from mlirpipe.schedule.choices import current_record

FINE, CRASHES, HANGS, RAISES, EXHAUSTS_MEMORY, CRASHES_IN_BUILD = range(6)
WRONG, KERNEL_TRAPS, KERNEL_HANGS = range(6, 9)


def elementwise(x, y):
    return (x * y + x) * y + x


def operands(rows=96):
    generator = torch.Generator().manual_seed(rows)
    return tuple(torch.randn(rows, 208, generator=generator) for _ in range(2))


def before_the_default(*stages):
    return mlirpipe.Pipeline.default("cpu").insert_before("mlirpipe-cpu-schedule", *stages)


def _vectorize(s, lanes):
    op, _ = s.tile_parallel(s.stage(), [1] * (len(s.stages[-1].shape) - 1) + [lanes])
    s.vectorize(op, int(lanes))
    s.clean_up()


@mlirpipe.register_schedule("scalar-by-default")
def scalar_by_default(s, widest: int = 8):
    """So slow by default that a gain shows on the noisiest machine."""
    s.only_if(s.kind == "elementwise")
    _vectorize(s, s.knob("lanes", [1, 4, widest]))


@mlirpipe.register_schedule("many-knobs")
def many_knobs(s):
    s.only_if(s.kind == "elementwise")
    for name in "abcd":
        s.knob(name, range(8))
    _vectorize(s, s.knob("lanes", [1, 4, 8]))


@mlirpipe.register_schedule("nothing-else-allowed")
def nothing_else_allowed(s):
    s.only_if(s.kind == "elementwise")
    s.require(s.knob("a", range(4)) + s.knob("b", range(4)) == 0, "the default")
    _vectorize(s, 8)


@mlirpipe.register_schedule("faulty")
def faulty(s, faults: tuple[int, ...] = ()):
    s.only_if(s.kind == "elementwise")
    fault = s.knob("fault", [FINE, *faults])
    if fault == CRASHES:
        ctypes.string_at(0)
    if fault == HANGS:
        time.sleep(1000)
    if fault == RAISES:
        raise ValueError("no such luck")
    if fault == EXHAUSTS_MEMORY:
        bytearray(1 << 60)
    _vectorize(s, 8)


@mlirpipe.register_pass("spoil", anchor="builtin.module")
def spoil(module):
    """Edits the scheduled kernel, as a miscompiling transform would."""
    fault = current_record().choices.get("fault")
    if fault == CRASHES_IN_BUILD:
        os.abort()
    if fault == WRONG:
        sums = walk(module, "arith.addf", "vector.fma", "math.fma")
        sums[-1].result.replace_all_uses_with(sums[-1].operands[0])
    kernel = walk(module, "func.func")[0]
    start = ir.InsertionPoint.at_block_begin(kernel.regions[0].blocks[0])
    if fault == KERNEL_TRAPS:
        ir.Operation.create("llvm.intr.trap", ip=start)
    if fault == KERNEL_HANGS:
        func.FuncOp("pause", ([], []), visibility="private", ip=ir.InsertionPoint(kernel))
        func.CallOp([], "pause", [], ip=start)


spoil.__pass__.cls.is_schedule = True


def with_faults(*faults):
    pipeline = before_the_default(f"faulty{{faults={','.join(map(str, faults))}}}")
    return pipeline.insert_after("mlirpipe-cpu-schedule", "spoil")
