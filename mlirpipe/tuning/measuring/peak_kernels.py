"""Loops that do nothing but multiply and add, or nothing but read."""

from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from mlirpipe.runtime.program.plan import CPU_ENTRY, KernelCode

_I64, _POINTER = ir.IntType(64), ir.PointerType()
_SUMS = 12
"""Enough to hide the latency of an FMA, and few enough for 16 registers."""
_TURNS = 40_000
_STREAMS = 4
_LINE_BYTES = 64

_Values = list[ir.Value]


def multiply_adds(features: Sequence[str]) -> tuple[KernelCode, int]:
    """A kernel of independent FMAs, and the flops that each thread does in it."""
    code, memory, _ = _entry()
    vector = _vector(features)
    signature = ir.FunctionType(vector, [vector] * 3)
    fused = ir.Function(code.module, signature, f"llvm.fmuladd.v{vector.count}f32")
    # The compiler cannot know that what is read is the same each time, so it merges no sums.
    factor, *sums = (_read(code, memory, vector) for _ in range(_SUMS + 1))
    sums = _repeat(
        code, _TURNS, sums, lambda _, sums: [code.call(fused, [s, factor, factor]) for s in sums]
    )
    for total in sums:
        code.store(total, memory, align=4)
        code.fence("seq_cst")
    return _finish(code, features), 2 * _TURNS * _SUMS * vector.count


def reads(features: Sequence[str], most_bytes: int, passes: int) -> tuple[KernelCode, int]:
    """A kernel in which each thread reads its own piece `passes` times, and the bytes it reads."""
    code, memory, thread = _entry()
    vector = _vector(features)
    lines = most_bytes // (_STREAMS * _LINE_BYTES)
    piece = lines * _STREAMS * _LINE_BYTES
    start = code.mul(thread, _I64(piece))

    def read_lines(line: ir.Value, _: _Values) -> _Values:
        first = code.add(start, code.mul(line, _I64(_LINE_BYTES)))
        for stream in range(0, piece, piece // _STREAMS):
            for offset in range(stream, stream + _LINE_BYTES, 4 * vector.count):
                position = code.add(first, _I64(offset))
                _read(code, code.gep(memory, [position], source_etype=ir.IntType(8)), vector)
        return []

    _repeat(code, passes, [], lambda *_: _repeat(code, lines, [], read_lines))
    return _finish(code, features), piece * passes


def _vector(features: Sequence[str]) -> ir.VectorType:
    lanes = 16 if "avx512f" in features else 8 if "avx" in features else 4
    return ir.VectorType(ir.FloatType(), lanes)


def _entry() -> tuple[ir.IRBuilder, ir.Value, ir.Value]:
    """A builder inside a kernel, its one buffer and the number of the thread."""
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, _POINTER, _I64, _I64])
    entry = ir.Function(ir.Module(), signature, CPU_ENTRY)
    code = ir.IRBuilder(entry.append_basic_block())
    return code, code.load(entry.args[0], typ=_POINTER), entry.args[2]


def _read(code: ir.IRBuilder, address: ir.Value, vector: ir.VectorType) -> ir.Value:
    """A load that stays even if its value is unused; the builder has no volatile one."""
    load = f"{'v' if vector.count > 4 else ''}movups ($1), $0"
    return code.asm(ir.FunctionType(vector, [_POINTER]), load, "=v,r", [address], side_effect=True)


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


def _finish(code: ir.IRBuilder, features: Sequence[str]) -> KernelCode:
    code.ret_void()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu="x86-64",
        features=",".join(f"+{feature}" for feature in features),
        reloc="pic",
        codemodel="small",
    )
    return KernelCode(machine.emit_object(llvm.parse_assembly(str(code.module))))
