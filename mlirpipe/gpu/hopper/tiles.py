"""Operands that the copy engine can read, and the tiles that it makes of them."""

import copy
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirpipe.gpu.hopper import instructions
from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.integers import resized
from mlirpipe.gpu.mapping.products import HALVES
from mlirpipe.gpu.mapping.thread import Thread, axis_values, shared_buffer
from mlirpipe.gpu.mapping.tiles import Operand
from mlirpipe.gpu.tensor_maps import tensor_map
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Load
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.mlir import builder
from mlirpipe.runtime.program.plan import TensorMap
from mlirpipe.sizes import is_multiple

ELEMENT_BYTES, SWIZZLE_BYTES = 2, 128
SPAN = SWIZZLE_BYTES // ELEMENT_BYTES
"""The elements in a line of a box, which is what one TMA copy moves. Longer lines take several."""
K_STEP = 16
_PATTERN_BYTES = 8 * SWIZZLE_BYTES
"""The swizzle repeats after eight lines, so tiles are aligned to this."""
_MOST_DIMS = 5


@dataclass(frozen=True)
class Strided:
    """An operand that is a strided view of 16-bit floats, aligned as TMA needs."""

    load: Load
    dims: tuple[Axis, ...]
    """The contiguous side of the matrix, its other side, then any batch axes that it has."""
    is_k_major: bool

    @classmethod
    def of(cls, operand: Operand) -> "Strided | None":
        outer, k = Axis(extent(operand.outer)), Axis(extent(operand.k_axes))
        point = axis_values(operand.outer, outer.index) | axis_values(operand.k_axes, k.index)
        load = scalar.rewrite(operand.element, point)
        if not isinstance(load, Load) or load.dtype not in HALVES or not load.address.is_linear:
            return None
        strides = load.address.terms
        sides = (k, outer) if strides.get(k) == 1 else (outer, k)
        batch = sorted(load.axes - {outer, k}, key=lambda axis: -axis.serial)
        others = [strides.get(axis, 0) for axis in (sides[1], *batch)]
        width = runs.full_width(load.dtype)
        is_aligned = all(is_multiple(size, width) for size in (load.address.offset, *others))
        is_mapped = strides.get(sides[0]) == 1 and all(n >= 0 and n != 0 for n in others)
        if not (is_aligned and is_mapped and k.extent >= 1 and len(others) < _MOST_DIMS):
            return None
        return cls(load, (*sides, *batch), sides[0] is k)


class BulkTile:
    """Shared memory for `slots` tiles of an operand, each stored as TMA boxes one after another."""

    def __init__(self, thread: Thread, source: Strided, shape: tuple[int, int], slots: int) -> None:
        self.thread, self.source, (self.outer, self.k_size) = thread, source, shape
        self.lines, self.line_length = shape if source.is_k_major else shape[::-1]
        self.nbytes = self.outer * self.k_size * ELEMENT_BYTES
        self._start = instructions.shared_address(
            shared_buffer(slots * self.nbytes, "i8", _PATTERN_BYTES)
        )
        address, dims = source.load.address, source.dims
        described = TensorMap(
            slot=0,
            offset=address.offset * ELEMENT_BYTES,
            element_bytes=ELEMENT_BYTES,
            shape=tuple(axis.extent for axis in dims),
            strides=tuple(address.terms[axis] * ELEMENT_BYTES for axis in dims[1:]),
            box=(SPAN, self.lines, *[1] * (len(dims) - 2)),
            swizzle_bytes=SWIZZLE_BYTES,
        )
        self._map = tensor_map(thread.buffers[source.load.tensor], described)

    def transposed(self) -> "BulkTile":
        """The same memory, as an operand whose K is this one's M or N."""
        twin = copy.copy(self)
        twin.source = replace(self.source, is_k_major=not self.source.is_k_major)
        twin.outer, twin.k_size = self.k_size, self.outer
        return twin

    def fetch(
        self, slot: Index, start: tuple[Index, Index], batch: dict[Axis, Index], mbarrier: ir.Value
    ) -> None:
        """Start a tile's TMA copies, from one thread. Beyond the operand's edges come zeros."""
        line, column = start if self.source.is_k_major else start[::-1]
        others = [line, *(batch[axis] for axis in self.source.dims[2:])]
        for first in range(0, self.line_length, SPAN):
            corner = [resized(self.thread.index(at), "i32") for at in (column + first, *others)]
            target = self._address(slot * self.nbytes + first * self.lines * ELEMENT_BYTES)
            instructions.load_box(target, self._map, corner, mbarrier)

    def descriptors(self, slot: Index, spans: Index) -> list[ir.Value]:
        """A `wgmma` descriptor for each step along K, from `spans * SPAN` along M or N on."""
        box_bytes = self.lines * SWIZZLE_BYTES
        skipped = spans * (SPAN * SWIZZLE_BYTES if self.source.is_k_major else box_bytes)
        start = builder.binary("arith.shrui", self._address(slot * self.nbytes + skipped), 4)
        # In units of 16 bytes: to the next box, and to the next eight lines. Then the swizzle.
        layout = box_bytes // 16 << 16 | _PATTERN_BYTES // 16 << 32 | 1 << 62
        first = builder.binary(
            "arith.ori", builder.create("arith.extui", builder.element_type("i64"), [start]), layout
        )

        def offset(k: int) -> int:
            if self.source.is_k_major:
                return k // SPAN * box_bytes + k % SPAN * ELEMENT_BYTES
            return k * SWIZZLE_BYTES

        return [
            builder.binary("arith.addi", first, offset(k) // 16)
            for k in range(0, self.k_size, K_STEP)
        ]

    def _address(self, offset: Index) -> ir.Value:
        return builder.binary("arith.addi", self._start, self.thread.index(offset))
