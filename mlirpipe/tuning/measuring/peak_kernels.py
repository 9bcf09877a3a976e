"""Loops that do nothing but multiply and add, or nothing but read."""

from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir

from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.runtime.program.plan import CPU_ENTRY, KernelCode

_I64, _POINTER = ir.IntType(64), ir.PointerType()
_TURNS = 40_000
_STREAMS = 4
_LINE_BYTES = 64

_Values = list[ir.Value]


def multiply_adds(machine: Machine) -> tuple[KernelCode, int]:
    """A kernel of independent FMAs, and the flops that each thread does in it."""
    code, memory, _ = _entry()
    vector = _vector(machine)
    signature = ir.FunctionType(vector, [vector] * 3)
    fused = ir.Function(code.module, signature, f"llvm.fmuladd.v{vector.count}f32")
    # The compiler cannot know that what is read is the same each time, so it merges no sums.
    factor, *sums = (
        _read(code, memory, machine) for _ in range(machine.instructions.busy_sums + 1)
    )
    sums = _repeat(
        code, _TURNS, sums, lambda _, sums: [code.call(fused, [s, factor, factor]) for s in sums]
    )
    for total in sums:
        code.store(total, memory, align=4)
        code.fence("seq_cst")
    return _finish(code, machine), 2 * _TURNS * len(sums) * vector.count


def reads(machine: Machine, most_bytes: int, passes: int) -> tuple[KernelCode, int]:
    """A kernel in which each thread reads its own piece `passes` times, and the bytes it reads."""
    code, memory, thread = _entry()
    vector = _vector(machine)
    lines = most_bytes // (_STREAMS * _LINE_BYTES)
    piece = lines * _STREAMS * _LINE_BYTES
    start = code.mul(thread, _I64(piece))

    def read_lines(line: ir.Value, _: _Values) -> _Values:
        first = code.add(start, code.mul(line, _I64(_LINE_BYTES)))
        for stream in range(0, piece, piece // _STREAMS):
            for offset in range(stream, stream + _LINE_BYTES, 4 * vector.count):
                position = code.add(first, _I64(offset))
                _read(code, code.gep(memory, [position], source_etype=ir.IntType(8)), machine)
        return []

    _repeat(code, passes, [], lambda *_: _repeat(code, lines, [], read_lines))
    return _finish(code, machine), piece * passes


def _vector(machine: Machine) -> ir.VectorType:
    return ir.VectorType(ir.FloatType(), machine.vector_bytes // 4)


def _entry() -> tuple[ir.IRBuilder, ir.Value, ir.Value]:
    """A builder inside a kernel, its one buffer and the number of the thread."""
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, _POINTER, _I64, _I64])
    entry = ir.Function(ir.Module(), signature, CPU_ENTRY)
    code = ir.IRBuilder(entry.append_basic_block())
    return code, code.load(entry.args[0], typ=_POINTER), entry.args[2]


def _read(code: ir.IRBuilder, address: ir.Value, machine: Machine) -> ir.Value:
    """A load that stays even if its value is unused; the builder has no volatile one."""
    signature = ir.FunctionType(_vector(machine), [_POINTER])
    return code.asm(signature, *machine.vectors.load, [address], side_effect=True)


def _repeat(
    code: ir.IRBuilder, turns: int, initial: _Values, body: Callable[[ir.Value, _Values], _Values]
) -> _Values:
    before, loop = code.block, code.append_basic_block()
    code.branch(loop)
    code.position_at_end(loop)
    turn, *carried = (code.phi(value.type) for value in (_I64(0), *initial))
    results, following = body(turn, carried), code.add(turn, _I64(1))
    for phi, first, later in zip(
        (turn, *carried), (_I64(0), *initial), (following, *results), strict=True
    ):
        phi.add_incoming(first, before)
        phi.add_incoming(later, code.block)
    after = code.append_basic_block()
    code.cbranch(code.icmp_unsigned("<", following, _I64(turns)), loop, after)
    code.position_at_end(after)
    return results


def _finish(code: ir.IRBuilder, machine: Machine) -> KernelCode:
    code.ret_void()
    target = machine.architecture.target_machine(machine.features)
    return KernelCode(target.emit_object(llvm.parse_assembly(str(code.module))))
