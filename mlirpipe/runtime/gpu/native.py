"""The launcher's loops over tensors and kernels, in the subset of Python that LLVM compiles."""

from __future__ import annotations

from mlirpipe.runtime.cpu.native.language import (
    Struct,
    Trailing,
    Word,
    c,
    int32,
    load32,
    stack,
    store32,
)
from mlirpipe.runtime.cpu.native.layout import CUDA
from mlirpipe.runtime.gpu.limits import POINTER_ALIGNMENT

_TYPE = object.__basicsize__ // 8 - 1
"""The word of an object that holds its type."""
_GRID_OFFSET = 8
"""Of `gridDimX` in a `CUDA_KERNEL_NODE_PARAMS`, in bytes."""
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
"""Of `CUtensorMapInterleave`, `CUtensorMapL2promotion` and `CUtensorMapFloatOOBfill`."""


class Operands(Struct):
    """The inputs and outputs that a plan's steps use."""

    torch_adapter: Word
    device_type: Word
    device_number: Word
    tensor_count: Word
    by_address: Trailing
    """Pointers to them, in the order of the last call, which seldom changes much."""


class Operand(Struct):
    is_output: Word
    ordinal: Word
    address_at: Word
    needed_at: Word
    """These two are positions of values."""
    span_start: Word


class Nodes(Struct):
    """Launches whose parameters lie in memory as the driver takes them."""

    executable: Word
    """The graph to keep up to date, if there is one."""
    set_parameters: Word
    set_enabled: Word
    encode_map: Word
    """These three are functions of the driver."""
    failed_node: Word
    failed_function: Word
    node_count: Word
    nodes: Trailing


class Node(Struct):
    node_handle: Word
    node_parameters: Word
    is_enabled: Word
    plain_part: Word
    """The grid, and then the pointers and scalars."""
    map_count: Word
    map_parts: Trailing


class Part(Struct):
    """Words that the driver is given together. A tensor map's are an address, shape and strides."""

    is_stale: Word
    """Whether the driver has yet to be given what is held."""
    word_count: Word
    held: Word
    terms: Word
    """For each word, the positions of the two values whose sum it is."""
    tensor_map: Word
    map_type: Word
    box: Word
    element_strides: Word
    swizzle: Word


def take_addresses(operands: Word, values: Word, inputs: Word, outputs: Word) -> Word:
    """False if any tensor needs a closer look: it may be refused, or have to be copied."""
    for n in range(operands.tensor_count):
        operand = operands.by_address[n]
        item = c.PySequence_GetItem(outputs if operand.is_output else inputs, operand.ordinal)
        is_usual = item and _take_address(operands, operand, values, item)
        c.Py_DecRef(item)
        if not is_usual:
            c.PyErr_Clear()
            return False
    return overlapping_output(operands, values) < 0


def _take_address(operands: Word, operand: Word, values: Word, item: Word) -> Word:
    adapter = operands.torch_adapter
    if not adapter.to_dlpack or not int32(c.PyType_IsSubtype(item[_TYPE], adapter.tensor_type)):
        return False
    found = stack(6)  # A DLTensor: data, device, rank and dtype, shape, strides, offset.
    if int32(adapter.to_dlpack(item, found)) or load32(found + 8) != operands.device_type:
        return False
    if operands.device_type == CUDA and load32(found + 12) != operands.device_number:
        return False
    start, nbytes = found[0] + found[5], (load32(found + 20) >> 8 & 255) // 8
    for dim in range(load32(found + 16)):
        nbytes *= found[3][dim]
    values[operand.address_at] = start
    is_aligned = found[0] and not start % POINTER_ALIGNMENT
    return is_aligned and nbytes >= max(values[operand.needed_at], 1)


def _sort(operands: Word, count: Word) -> Word:
    """Shell's sort, which is quick on what is nearly in order."""
    gap = count
    while gap > 1:
        gap = (gap + 2) // 3
        for n in range(gap, count):
            operand, place = operands[n], n
            while place >= gap and operands[place - gap].span_start > operand.span_start:
                operands[place] = operands[place - gap]
                place -= gap
            operands[place] = operand


def overlapping_output(operands: Word, values: Word) -> Word:
    """The number of an output that shares memory with another operand, or -1."""
    ordered, count = operands.by_address, operands.tensor_count
    for n in range(count):
        ordered[n].span_start = values[ordered[n].address_at]
    _sort(ordered, count)
    reach, written_reach, last_written = 0, 0, -1
    for n in range(count):
        operand = ordered[n]
        start, end = operand.span_start, operand.span_start + values[operand.needed_at]
        if start < min(end, reach if operand.is_output else written_reach):
            return operand.ordinal if operand.is_output else last_written
        reach = max(reach, end)
        if operand.is_output and end > written_reach:
            written_reach, last_written = end, operand.ordinal
    return -1


def refresh(nodes: Word, values: Word) -> Word:
    """Bring the parameters, and the graph, up to date with `values`. Returns a `CUresult`."""
    for n in range(nodes.node_count):
        node, nodes.failed_node = nodes.nodes[n], n
        grid = node.plain_part.terms
        has_blocks = values[grid[0]] and values[grid[2]] and values[grid[4]]
        status = _refresh_node(nodes, node, values) if has_blocks else 0
        # A node's grid cannot be empty, so it is switched off instead.
        if not status and nodes.executable and has_blocks != node.is_enabled:
            nodes.failed_function = nodes.set_enabled
            status = int32(nodes.set_enabled(nodes.executable, node.node_handle, has_blocks))
            node.is_enabled = node.is_enabled if status else has_blocks
        if status:
            return status
    return 0


def _refresh_node(nodes: Word, node: Word, values: Word) -> Word:
    plain = node.plain_part
    for n in range(node.map_count):
        part = node.map_parts[n]
        if _fill(part, values):
            plain.is_stale, status = True, _encode(nodes, part)
            if status:
                return status
            part.is_stale = False
    if not _fill(plain, values):
        return 0
    for dim in range(3):
        store32(node.node_parameters + _GRID_OFFSET + 4 * dim, plain.held[dim])
    status, nodes.failed_function = 0, nodes.set_parameters
    if nodes.executable:
        parameters = node.node_parameters
        status = int32(nodes.set_parameters(nodes.executable, node.node_handle, parameters))
    plain.is_stale = status != 0
    return status


def _fill(part: Word, values: Word) -> Word:
    held, terms, changes = part.held, part.terms, 0
    for n in range(part.word_count):
        word = values[terms[2 * n]] + values[terms[2 * n + 1]]
        changes |= word ^ held[n]
        held[n] = word
    part.is_stale |= changes != 0
    return part.is_stale


def _encode(nodes: Word, part: Word) -> Word:
    rank, nodes.failed_function = part.word_count // 2, nodes.encode_map
    shape = part.held + 8
    return int32(
        nodes.encode_map(
            part.tensor_map,
            part.map_type,
            rank,
            part.held[0],
            shape,
            shape + 8 * rank,
            part.box,
            part.element_strides,
            _NO_INTERLEAVE,
            part.swizzle,
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )
    )
