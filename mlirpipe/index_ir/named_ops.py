"""Turns a generic op into the named op that it spells out, such as `linalg.matmul`, and back."""

import re

from torch_mlir import ir
from torch_mlir.dialects import linalg

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.mlir.context import body, walk

# The loops that index each operand, in upstream's order.
_ACCESSES = {
    "linalg.dot": ["d0", "d0", ""],
    "linalg.matvec": ["d0, d1", "d1", "d0"],
    "linalg.vecmat": ["d1", "d1, d0", "d0"],
    "linalg.matmul": ["d0, d2", "d2, d1", "d0, d1"],
    "linalg.batch_matmul": ["d0, d1, d3", "d0, d3, d2", "d0, d1, d2"],
    "linalg.conv_2d": ["d0 + d2, d1 + d3", "d2, d3", "d0, d1"],
    "linalg.conv_2d_nhwc_hwcf": ["d0, d1 + d4, d2 + d5, d6", "d4, d5, d6, d3", "d0, d1, d2, d3"],
    "linalg.conv_2d_nhwc_fhwc": ["d0, d1 + d4, d2 + d5, d6", "d3, d4, d5, d6", "d0, d1, d2, d3"],
    "linalg.conv_2d_nchw_fchw": ["d0, d4, d2 + d5, d3 + d6", "d1, d4, d5, d6", "d0, d1, d2, d3"],
}
_TRANSPOSABLE = ("linalg.matmul", "linalg.batch_matmul")
_BODIES = (["arith.mulf", "arith.addf"], ["arith.muli", "arith.addi"])
NAMES = tuple(_ACCESSES)


def specialized(generic: ir.Operation) -> ir.Operation:
    """The named op that replaces `generic`, or `generic` itself if there is none."""
    if not _multiplies_and_adds(body(generic)):
        return generic
    maps = generic.attributes["indexing_maps"]
    accesses = [", ".join(map(str, mapping.value.results)) for mapping in maps]
    for name, usual in _ACCESSES.items():
        if accesses == usual and name not in _TRANSPOSABLE:
            return _replaced(generic, name, {})
        if name in _TRANSPOSABLE and all(map(_is_transposed_at_most, accesses, usual)):
            return _replaced(generic, name, {"indexing_maps": maps})
    return generic


def _is_transposed_at_most(access: str, usual: str) -> bool:
    """Whether the two differ in no more than the order of their last two loops."""
    loops, usual_loops = access.split(", "), usual.split(", ")
    return loops[:-2] == usual_loops[:-2] and sorted(loops) == sorted(usual_loops)


def _multiplies_and_adds(block: ir.Block) -> bool:
    *ops, terminator = block.operations
    if len(block.arguments) != 3 or [op.name for op in ops] not in _BODIES:
        return False
    (left, right, total), (product, added) = block.arguments, ops
    wiring = [*product.operands, *added.operands, *terminator.operands]
    return str(total.type) != "i1" and wiring == [left, right, total, product.result, added.result]


def generalize(root: ir.Operation) -> None:
    """Undo `specialized` on every op inside `root`."""
    for op in walk(root, *NAMES):
        if attrs.PART_OF not in op.attributes:
            continue
        maps = linalg.get_indexing_maps(op)
        parallel = len(maps[2].value.results)
        with op.context:
            kinds = iterator_types(parallel, maps[2].value.n_dims - parallel)
            _replaced(op, "linalg.generic", {"indexing_maps": maps, "iterator_types": kinds})


def generalize_for(script: str, root: ir.Operation) -> None:
    """Make named ops generic, unless the transform `script` matches one by its name."""
    if not any(f'"{name}"' in script for name in NAMES):
        generalize(root)


def generic_text(root: ir.Operation) -> str:
    """The IR of `root` with no locations, which is the same whether its ops are named or not."""
    if not walk(root, *NAMES):
        return root.get_asm(use_local_scope=True, assume_verified=True)
    copy = root.clone(ip=False)
    generalize(copy)
    return copy.get_asm(use_local_scope=True, assume_verified=True)


def iterator_types(parallel: int, reducing: int) -> ir.Attribute:
    kinds = ["parallel"] * parallel + ["reduction"] * reducing
    return ir.AttrBuilder.get("IteratorTypeArrayAttr")(kinds, ir.Context.current)


def _replaced(old: ir.Operation, name: str, attributes: dict[str, ir.Attribute]) -> ir.Operation:
    # Attributes with a dialect's prefix are marks, which say nothing of what the op computes.
    marks = {
        key: old.attributes[key] for key in old.attributes if re.match(r"(?!linalg)\w+\.", key)
    }
    attributes = marks | attributes | {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([2, 1])}
    types, place = [result.type for result in old.results], ir.InsertionPoint(old)
    new = ir.Operation.create(
        name, types, list(old.operands), attributes, regions=1, loc=old.location, ip=place
    )
    body(old).append_to(new.regions[0])
    for result, replacement in zip(old.results, new.results, strict=True):
        result.replace_all_uses_with(replacement)
    old.erase()
    return new.operation
