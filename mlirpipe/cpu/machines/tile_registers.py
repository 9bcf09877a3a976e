"""AMX's eight tile registers, each of up to 16 rows of 16 words, as upstream's ops."""

from torch_mlir import ir
from torch_mlir.dialects import x86

from mlirpipe.index_ir.dtypes import BYTES

SIDE = 16


def _tile_type(rows: int, words: int, dtype: str) -> ir.Type:
    return ir.Type.parse(f"!x86.amx.tile<{rows}x{words * 4 // BYTES[dtype]}x{dtype}>")


def zeros(rows: int, dtype: str) -> ir.Value:
    return x86.amx_tile_zero(_tile_type(rows, SIDE, dtype))


def load(
    rows: int, words: int, dtype: str, buffer: ir.Value, start: ir.Value, stride: ir.Value
) -> ir.Value:
    """`start` and `stride` count the flat buffer's own elements, which need not be of `dtype`."""
    return x86.amx_tile_load(_tile_type(rows, words, dtype), buffer, [start], stride=stride)


def store(tile: ir.Value, buffer: ir.Value, start: ir.Value, stride: ir.Value) -> None:
    x86.amx_tile_store(buffer, [start], tile, stride=stride)


def add_products(
    total: ir.Value,
    left: ir.Value,
    right: ir.Value,
    is_left_unsigned: bool,
    is_right_unsigned: bool,
) -> ir.Value:
    """Row k of `right` has a word for each column, which meets word k of each row of `left`."""
    if "f32" in str(total.type):
        return x86.amx_tile_mulf(left, right, total)
    signs = {"is_zext_lhs": is_left_unsigned, "is_zext_rhs": is_right_unsigned}
    return x86.amx_tile_muli(left, right, total, **signs)
