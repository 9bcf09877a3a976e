"""Python as the interpreter's host. A handle is a reference to an object.

It calls Python's C API, and reads torch's tensors through DLPack, so a usual call runs no bytecode.
The GIL is given up for long work, and taken again only when an object is needed.
"""

from __future__ import annotations

import enum

from mlirpipe.runtime.cpu.native import arenas, pool, tensors, workers
from mlirpipe.runtime.cpu.native.language import Struct, Word, c, int32, load32, stack
from mlirpipe.runtime.cpu.native.layout import (
    BFLOAT,
    BOOL,
    CPU,
    CUDA,
    DEVICE_NUMBER_SHIFT,
    DEVICE_SHIFT,
    FLOAT,
    HUGE_PAGE,
    Failure,
    Tensor,
)

_TYPE = object.__basicsize__ // 8 - 1
"""The word of an object that holds its type."""
_POLL_NANOSECONDS = 50_000_000
TRUE, NONE, _INT = id(True), id(None), id(int)


class Mode(enum.IntEnum):
    RUN, ONLY_FIND = range(2)
    TAKE_INPUTS = enum.auto()
    """Their list is emptied, so that each is freed after its last use."""
    UNLESS_PROFILING = enum.auto()
    """Under `torch.profiler`, kernels are run one by one from Python, to give each a span."""


class Adapter(Struct):
    """The members of `runtime.adapter.Adapter` that native code uses, by their addresses."""

    describe: Word
    make: Word
    view: Word
    copy: Word
    clone: Word
    thread_count: Word
    is_poisoning: Word
    quick_make: Word
    quick_make_on_gpu: Word
    current_gpu: Word
    quick_dtypes: Word
    profiler: Word
    profiler_flag: Word
    tensor_type: Word
    parameter_type: Word
    is_negated: Word
    to_dlpack: Word
    openmp_parallel: Word
    openmp_thread: Word
    openmp_threads: Word
    openmp_barrier: Word


def type_of(item: Word) -> Word:
    return item[_TYPE]


def enter_python(frame: Word) -> Word:
    if frame.thread_state:
        c.PyEval_RestoreThread(frame.thread_state)
        frame.thread_state = 0


def apply(function: Word, count: Word, first: Word, second: Word, third: Word) -> Word:
    arguments = stack(3)
    arguments[0], arguments[1], arguments[2] = first, second, third
    return c.PyObject_Vectorcall(function, arguments, count, 0)


def holds(function: Word, count: Word, argument: Word) -> Word:
    """For functions of C that return a bool, and do not fail."""
    answer = apply(function, count, argument, 0, 0)
    c.Py_DecRef(answer)
    return answer == TRUE


def take_input(frame: Word, tensor: Word, position: Word) -> Word:
    return _adopt(frame, tensor, c.PySequence_GetItem(frame.inputs, position))


def take_object(frame: Word, tensor: Word, position: Word) -> Word:
    enter_python(frame)
    return _adopt(frame, tensor, c.PySequence_GetItem(frame.objects, position))


def accept(frame: Word) -> Word:
    if frame.mode == Mode.TAKE_INPUTS:
        c.PyList_SetSlice(frame.inputs, 0, c.PyList_Size(frame.inputs), 0)
    return Failure.IN_HOST if frame.mode == Mode.ONLY_FIND else 0


def _adopt(frame: Word, tensor: Word, item: Word) -> Word:
    """Describe `item`, a new reference or 0 after an error, which the tensor then owns."""
    tensor.handle, adapter = item, frame.adapter
    if not item:
        return Failure.IN_HOST
    if item == NONE or type_of(item) == _INT:
        tensor.kind, tensor.is_readable = 0, False
        return 0
    room = (frame.image.tensor_words - Tensor.WORDS) // 2
    is_plain = type_of(item) == adapter.tensor_type or type_of(item) == adapter.parameter_type
    is_plain = is_plain and not holds(adapter.is_negated, 1, item)
    if is_plain and _describe_quickly(adapter, tensor, room):
        return 0
    words = apply(adapter.describe, 1, item, 0, 0)
    if not words:
        return Failure.IN_HOST
    tensor.data, tensor.kind, tensor.rank = _int(words, 0), _int(words, 1), _int(words, 2)
    tensor.is_readable = _int(words, 3)
    if tensor.rank > room:  # Only the host will use it.
        tensor.data, tensor.is_readable = 0, False
    for n in range(2 * min(tensor.rank, room)):
        tensor.dims[n] = _int(words, 4 + n)
    c.Py_DecRef(words)
    return 0


def _int(numbers: Word, position: Word) -> Word:
    return c.PyLong_AsLongLong(c.PyTuple_GetItem(numbers, position))


def _describe_quickly(adapter: Word, tensor: Word, room: Word) -> Word:
    """False for all but a dense tensor of a usual dtype, on the CPU or a CUDA GPU."""
    found = stack(6)  # A DLTensor: data, device, rank and dtype, shape, strides, offset.
    if int32(adapter.to_dlpack(tensor.handle, found)):
        c.PyErr_Clear()
        return False
    device, rank, dtype = load32(found + 8), load32(found + 16), load32(found + 20)
    is_usual = dtype & 255 <= FLOAT or dtype & 255 == BFLOAT or dtype & 255 == BOOL
    if not is_usual or rank > room or (device != CPU and device != CUDA) or not found[0]:
        return False
    number = load32(found + 12) << DEVICE_NUMBER_SHIFT if device == CUDA else 0
    tensor.kind, tensor.rank = dtype | device << DEVICE_SHIFT | number, rank
    for dim in range(rank):
        tensor.dims[2 * dim], tensor.dims[2 * dim + 1] = found[3][dim], found[4][dim]
    tensors.set_data(tensor, found[0] + found[5])
    tensor.is_readable = device == CPU
    return True


def _dims(tensor: Word, strides: Word) -> Word:
    numbers = c.PyTuple_New(tensor.rank)
    for dim in range(tensor.rank):
        c.PyTuple_SetItem(numbers, dim, c.PyLong_FromLongLong(tensor.dims[2 * dim + strides]))
    return numbers


def _with_layout(function: Word, tensor: Word, last: Word) -> Word:
    shape, strides = _dims(tensor, False), _dims(tensor, True)
    result = apply(function, 3, shape, strides, last)
    c.Py_DecRef(shape)
    c.Py_DecRef(strides)
    return result


def _quick_maker(adapter: Word, kind: Word) -> Word:
    """0 if there is none. That for a GPU takes no device, and uses the current one."""
    if holds(adapter.is_poisoning, 0, 0):
        return 0
    if kind >> DEVICE_SHIFT == CPU:
        return adapter.quick_make
    if not adapter.current_gpu:
        return 0
    number = apply(adapter.current_gpu, 0, 0, 0, 0)
    is_current = number and c.PyLong_AsLongLong(number) == kind >> DEVICE_NUMBER_SHIFT
    c.Py_DecRef(number)
    c.PyErr_Clear()
    return adapter.quick_make_on_gpu if is_current else 0


def make_object(frame: Word, tensor: Word) -> Word:
    enter_python(frame)
    adapter, kind = frame.adapter, c.PyLong_FromLongLong(tensor.kind)
    dtype = c.PyDict_GetItem(adapter.quick_dtypes, kind)
    maker, failure = _quick_maker(adapter, tensor.kind) if dtype else 0, 0
    if maker:
        tensor.handle = _with_layout(maker, tensor, dtype)
    else:
        tensor.handle = _with_layout(adapter.make, tensor, kind)
    c.Py_DecRef(kind)
    is_quick = maker and tensor.handle and adapter.to_dlpack
    if not (is_quick and _describe_quickly(adapter, tensor, tensor.rank)):
        failure = _adopt(frame, tensor, tensor.handle)
    # A large result is often new memory, whose faults take longer than filling it.
    if not failure and tensor.is_readable and tensors.span_bytes(tensor) >= 2 * HUGE_PAGE:
        arenas.advise_huge_pages(tensor.data, tensors.span_bytes(tensor))
    return failure


def _object(frame: Word, tensor: Word) -> Word:
    """The tensor's handle, which is made if it has none. 0 after an error."""
    enter_python(frame)
    base = tensor.base
    if tensor.handle:
        return tensor.handle
    if tensor.is_alias:
        return _object(frame, base)
    if base:
        offset = (tensor.data - base.data) // tensors.item_bytes(base) if tensor.data else 0
        owner = _object(frame, base)
        place = c.Py_BuildValue("OL", owner, offset) if owner else 0
        if place:
            tensor.handle = _with_layout(frame.adapter.view, tensor, place)
            c.Py_DecRef(place)
        return tensor.handle
    # Views may still read its own memory, so that stays.
    twin = stack(frame.image.tensor_words)
    c.memcpy(twin, tensor, 8 * frame.image.tensor_words)
    failure = make_object(frame, twin)
    tensor.handle = twin.handle
    if not failure:
        c.memcpy(twin.data, tensor.data, tensors.span_bytes(tensor))
    return 0 if failure else tensor.handle


def drop_object(frame: Word, handle: Word) -> Word:
    enter_python(frame)
    c.Py_DecRef(handle)


def copy_object(frame: Word, tensor: Word, source: Word) -> Word:
    if not (_object(frame, tensor) and _object(frame, source)):
        return Failure.IN_HOST
    result = apply(frame.adapter.copy, 2, tensor.handle, source.handle, 0)
    c.Py_DecRef(result)
    return 0 if result else Failure.IN_HOST


def clone_object(frame: Word, tensor: Word, source: Word) -> Word:
    if not _object(frame, source):
        return Failure.IN_HOST
    return _adopt(frame, tensor, apply(frame.adapter.clone, 1, source.handle, 0, 0))


def read_object(frame: Word, tensor: Word, result: Word) -> Word:
    number = c.PyNumber_Long(tensor.handle) if _object(frame, tensor) else 0
    result[0] = c.PyLong_AsLongLong(number) if number else 0
    c.Py_DecRef(number)
    return Failure.IN_HOST if c.PyErr_Occurred() else 0


def _objects(frame: Word, operands: Word, count: Word) -> Word:
    enter_python(frame)
    items = c.PyTuple_New(count)
    for n in range(count):
        if operands[n] <= 0:
            item = c.PyLong_FromLongLong(frame.values[-operands[n]])
        else:
            item = _object(frame, frame.values + 8 * operands[n])
            c.Py_IncRef(item)
        if not item:
            c.Py_DecRef(items)
            return 0
        c.PyTuple_SetItem(items, n, item)
    return items


def call_object(frame: Word, tensor: Word, position: Word, operands: Word, count: Word) -> Word:
    items = _objects(frame, operands, count)
    result = apply(c.PyTuple_GetItem(frame.objects, position), 1, items, 0, 0) if items else 0
    c.Py_DecRef(items)
    return _adopt(frame, tensor, result)


def give_results(frame: Word, operands: Word, count: Word) -> Word:
    frame.outputs = _objects(frame, operands, count)
    return 0 if frame.outputs else Failure.IN_HOST


def blame(frame: Word, tensor: Word) -> Word:
    enter_python(frame)
    frame.outputs = tensor.handle
    c.Py_IncRef(frame.outputs)


def poll(frame: Word) -> Word:
    now = workers.nanoseconds()
    if now - frame.last_poll < _POLL_NANOSECONDS:
        return 0
    frame.last_poll = now
    enter_python(frame)
    if int32(c.PyErr_CheckSignals()):
        return Failure.IN_HOST
    frame.thread_state = c.PyEval_SaveThread()
    return 0


def begin_long_work(frame: Word) -> Word:
    if not frame.threads:
        enter_python(frame)
        count = apply(frame.adapter.thread_count, 0, 0, 0, 0)
        if not count:
            return Failure.IN_HOST
        frame.threads = c.PyLong_AsLongLong(count)
        c.Py_DecRef(count)
    if not frame.thread_state:
        frame.thread_state = c.PyEval_SaveThread()
    return 0


def run_on_team(frame: Word, job: Word, threads: Word) -> Word:
    adapter, both = frame.adapter, stack(2)
    if not adapter.openmp_parallel:
        return pool.run_on_pool(job, threads)
    workers.openmp_barrier[0], both[0], both[1] = adapter.openmp_barrier, adapter, job
    adapter.openmp_parallel(_work_in_region, both, threads, 0)


def _work_in_region(both: Word) -> Word:
    adapter = both[0]
    workers.work(both[1], int32(adapter.openmp_thread()), int32(adapter.openmp_threads()))
