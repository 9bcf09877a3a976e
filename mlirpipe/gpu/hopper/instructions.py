"""Hopper's instructions as inline PTX. An address in shared memory is an i32.

Upstream's ops lack a `wgmma` whose left operand is in registers, and some of them lower to
intrinsics that are newer than llvmlite's LLVM.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import llvm, memref

from mlirpipe.gpu.mapping.integers import resized
from mlirpipe.gpu.mapping.thread import Values
from mlirpipe.mlir import builder

_ORDERED_UNEQUAL = 6
_CONSTRAINTS = {"i32": "r", "i64": "l", "!llvm.ptr": "l"}


def _ptx(
    text: str, *operands: ir.Value, updated: Sequence[ir.Value] = (), written: int = 0
) -> Values:
    """Emit inline PTX. `$0`, `$1`, ... are its f32 results, updated or new, and then `operands`."""
    kinds = [builder.element_type("f32")] * (len(updated) + written)
    constraints = ["=f"] * len(kinds) + [_CONSTRAINTS[str(value.type)] for value in operands]
    constraints += [*map(str, range(len(updated))), "~{memory}"]
    result = llvm.StructType.get_literal(kinds) if kinds else None
    op = llvm.InlineAsmOp(
        result, [*operands, *updated], text, ",".join(constraints), has_side_effects=True
    )
    return [llvm.extractvalue(kind, op.result, [n]) for n, kind in enumerate(kinds)]


def shared_address(buffer: ir.Value) -> ir.Value:
    return resized(memref.extract_aligned_pointer_as_index(buffer), "i32")


def init_mbarrier(address: ir.Value, arrivals: int) -> None:
    _ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", address)


def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to TMA."""
    _ptx("fence.proxy.async.shared::cta;")


def arrive(address: ir.Value, lane: ir.Value) -> None:
    """Arrive at an mbarrier if `lane` is 0. A branch there would make ptxas serialise `wgmma`."""
    arrival = "mbarrier.arrive.shared::cta.b64 _, [$0];"
    _ptx(f"{{ .reg .pred first; setp.eq.b32 first, $1, 0; @first {arrival} }}", address, lane)


def arrive_expecting(address: ir.Value, nbytes: int) -> None:
    _ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {nbytes};", address)


def wait(address: ir.Value, parity: ir.Value) -> None:
    """Spin until the mbarrier at `address` has completed its phase of that parity."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    _ptx(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", address, parity)


def load_box(target: ir.Value, tensor_map: ir.Value, corner: Values, mbarrier: ir.Value) -> None:
    name = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    )
    _ptx(
        f"{name} [$0], [$1, {_list(3, len(corner))}], [$2];", target, tensor_map, mbarrier, *corner
    )


class Product(NamedTuple):
    """The operands of some `wgmma`s that add to the same sums, each for 16 of K."""

    lefts: Sequence[Values]
    """Each `wgmma`'s left operand: a descriptor of shared memory, or four registers."""
    rights: Values
    turned: tuple[bool, bool]
    """Whether each side is contiguous along M or N, and not along K."""


def multiply(products: Sequence[Product], dtype: str, columns: int, sums: Values | None) -> Values:
    """Start a group of `wgmma`s that add to `sums`, or to zero. Read its sums after `finish`."""
    name, count = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype}", columns // 2
    lines, operands = ["wgmma.fence.sync.aligned;"], list[ir.Value]()
    for number, (lefts, rights, turned) in enumerate(products):
        for step, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            first, is_held = count * len(products) + len(operands), len(left) > 1
            flags = map(int, (bool(step or sums), 1, 1, *turned[is_held:]))
            parts = _list(first, 4) if is_held else f"${first}", f"${first + len(left)}", *flags
            lines.append(f"{name} {_list(number * count, count)}, {', '.join(map(str, parts))};")
            operands += [*left, right]
    text = "\n\t".join([*lines, "wgmma.commit_group.sync.aligned;"])
    return _ptx(text, *operands, updated=sums or (), written=0 if sums else count * len(products))


def finish(sums: Values, groups_left: int = 0) -> Values:
    """Wait for all but `groups_left` groups. `sums` pass through, so no read moves above it."""
    return _ptx(f"wgmma.wait_group.sync.aligned {groups_left};", updated=sums)


def divide(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    """An f32 quotient, refined once. `div.rn` has a call, which can make ptxas serialise wgmma."""

    def roughly(value: ir.Value) -> ir.Value:
        return llvm.inline_asm(value.type, [value, divisor], "div.full.f32 $0, $1, $2;", "=f,f,f")

    quotient, negated = roughly(dividend), builder.create("arith.negf", divisor.type, [divisor])
    rest = builder.create("llvm.intr.fma", divisor.type, [negated, quotient, dividend])
    corrected = builder.binary("arith.addf", quotient, roughly(rest))
    # An infinity makes the correction NaN, and a zero would lose its sign.
    differs = builder.compare("arith.cmpf", _ORDERED_UNEQUAL, corrected, quotient)
    return builder.select(differs, corrected, quotient)


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"
