"""The functions that Python calls. Two of them run the first of some entries that serves a call.

An entry is the tuple `runtime.entry.Entry.native`. `find` takes a call's tensors, and `call` takes
its arguments as they were passed.
"""

from mlirpipe.runtime.cpu.native import interpreter, python_host
from mlirpipe.runtime.cpu.native.language import Static, Word, c, int32, stack
from mlirpipe.runtime.cpu.native.layout import Failure, Frame
from mlirpipe.runtime.cpu.native.python_host import NONE, TRUE, Mode, apply, enter_python, type_of

IMAGE, ADAPTER, OBJECTS, FINISH, FAIL = range(5)
"""The items of an entry."""
_NOT_SERVED = id(NotImplemented)
_LITERAL_ITEMS, _AGAIN_ITEMS = 2, 1
"""A structure's classes are told apart by their lengths."""
_LIST, _TUPLE, _DICT = 1 << 25, 1 << 26, 1 << 29
"""Python's flags for subclasses of these."""
_INT, _STR, _FLOAT, _EQUAL = id(int), id(str), id(float), 2

_uses, _names = Static(1), Static(1)


def find(_module: Word, arguments: Word, _count: Word) -> Word:
    """`find(entries, inputs, mutables, mode)` is the result, or else `NotImplemented`.

    With `Mode.ONLY_FIND`, the result is the position of the entry.
    """
    result = _run_first(arguments[0], arguments[1], arguments[2], c.PyLong_AsLong(arguments[3]))
    if result == _NOT_SERVED:
        c.Py_IncRef(result)
    return result


def call(model: Word, args: Word, kwargs: Word) -> Word:
    """The `__call__` of `CalledLikeTheModel`. What it cannot serve goes to that class's `_call`."""
    if not _names[0]:
        _names[0] = c.PyUnicode_InternFromString("_known_kinds")
    holder = c.PyObject_GetAttr(model, _names[0])
    if not holder:
        return 0
    kinds, result = c.PySequence_GetItem(holder, 0), _NOT_SERVED
    c.Py_DecRef(holder)
    for n in range(c.PyTuple_Size(kinds)):
        kind = c.PyTuple_GetItem(kinds, n)
        inputs, mutables = c.PyList_New(0), c.PyList_New(0)
        if _is_call_like(kind, args, kwargs, inputs, mutables):
            result = _run_first(c.PyTuple_GetItem(kind, 2), inputs, mutables, Mode.UNLESS_PROFILING)
        c.Py_DecRef(inputs)
        c.Py_DecRef(mutables)
        if result != _NOT_SERVED:
            break
    c.Py_DecRef(kinds)
    if result != _NOT_SERVED:
        return result
    return c.PyObject_CallMethod(
        model, "_call", "ON", args, c.PyDict_Copy(kwargs) if kwargs else c.PyDict_New()
    )


def repeat(function: Word, work: Word, frame: Word) -> Word:
    """Call `function(work, frame, interpreter.run)` until it gives a result, or a signal raises."""
    result = 0
    while not result and not python_host.poll(frame):
        result = function(work, frame, interpreter.run)
    enter_python(frame)
    return result


def _run_first(entries: Word, inputs: Word, mutables: Word, mode: Word) -> Word:
    frame = stack(Frame.WORDS)
    for n in range(c.PyTuple_Size(entries)):
        entry = c.PyTuple_GetItem(entries, n)
        c.memset(frame, 0, 8 * Frame.WORDS)
        frame.image = c.PyLong_AsVoidPtr(c.PyTuple_GetItem(entry, IMAGE))
        frame.adapter = c.PyLong_AsVoidPtr(c.PyTuple_GetItem(entry, ADAPTER))
        frame.objects, frame.inputs, frame.mode = c.PyTuple_GetItem(entry, OBJECTS), inputs, mode
        if mode == Mode.UNLESS_PROFILING and _is_profiling(frame.adapter):
            return _NOT_SERVED
        failure = interpreter.run(frame)
        enter_python(frame)
        if frame.is_accepted:
            _uses[0] += 1
            frame.image.last_use = _uses[0]
            if mode == Mode.ONLY_FIND:
                return c.PyLong_FromLong(n)
            if failure:
                return _fail(entry, failure, frame.outputs)
            return _finish(entry, frame.outputs, mutables)
        if failure == Failure.IN_HOST:
            return 0
    return _NOT_SERVED


def _is_profiling(adapter: Word) -> Word:
    flag = c.PyDict_GetItem(adapter.profiler, adapter.profiler_flag)
    return flag == TRUE


def _fail(entry: Word, failure: Word, culprit: Word) -> Word:
    if failure != Failure.IN_HOST:
        number = c.PyLong_FromLong(failure)
        apply(c.PyTuple_GetItem(entry, FAIL), 2, number, culprit if culprit else NONE, 0)
        c.Py_DecRef(number)
    c.Py_DecRef(culprit)
    return 0


def _finish(entry: Word, outputs: Word, mutables: Word) -> Word:
    """An entry's `finish` is None for the tuple itself, True for its item, or else a function."""
    finish = c.PyTuple_GetItem(entry, FINISH)
    if finish == NONE or mutables == NONE:
        return outputs
    if finish == TRUE:
        result = c.PySequence_GetItem(outputs, 0)
    else:
        result = apply(finish, 2, outputs, mutables, 0)
    c.Py_DecRef(outputs)
    return result


def _is_call_like(kind: Word, args: Word, kwargs: Word, inputs: Word, mutables: Word) -> Word:
    """Does what `Arguments.of` does, for a call that has the structure of `kind`."""
    items, keywords = c.PyTuple_GetItem(c.PyTuple_GetItem(kind, 0), 1), c.PyTuple_GetItem(kind, 1)
    count, named = c.PyTuple_Size(args), c.PyDict_Size(kwargs) if kwargs else 0
    if named != c.PyTuple_Size(keywords) or count + named != c.PyTuple_Size(items):
        return False
    for n in range(count + named):
        if n < count:
            value = c.PyTuple_GetItem(args, n)
        else:
            value = c.PyDict_GetItem(kwargs, c.PyTuple_GetItem(keywords, n - count))
        if not value or not _is_like(value, _part(items, n, 1), inputs, mutables):
            return False
    return True


def _part(pairs: Word, position: Word, which: Word) -> Word:
    return c.PyTuple_GetItem(c.PyTuple_GetItem(pairs, position), which)


def _is_like(value: Word, structure: Word, inputs: Word, mutables: Word) -> Word:
    """What should be a tensor is not looked at: the entry does that."""
    if structure == NONE:
        return not int32(c.PyList_Append(inputs, value))
    first, length = c.PyTuple_GetItem(structure, 0), c.PyTuple_Size(structure)
    if length == _LITERAL_ITEMS:
        return _is_same(value, first)
    if length == _AGAIN_ITEMS:
        return value == c.PyList_GetItem(mutables, c.PyLong_AsLong(first))
    if type_of(value) != first:
        return False
    flags, items = c.PyType_GetFlags(first), c.PyTuple_GetItem(structure, 1)
    if not flags & _TUPLE:
        for n in range(c.PyList_Size(mutables)):
            if value == c.PyList_GetItem(mutables, n):
                return False
        c.PyList_Append(mutables, value)
    if flags & (_LIST | _TUPLE):
        return _are_items_like(value, items, inputs, mutables)
    if flags & _DICT:
        return _are_entries_like(value, items, inputs, mutables)
    attributes = c.PyObject_GenericGetDict(value, 0)
    is_like = _are_entries_like(attributes, c.PyTuple_GetItem(structure, 2), inputs, mutables)
    c.Py_DecRef(attributes)
    return is_like


def _are_items_like(value: Word, items: Word, inputs: Word, mutables: Word) -> Word:
    is_list = c.PyType_GetFlags(type_of(value)) & _LIST
    if (c.PyList_Size(value) if is_list else c.PyTuple_Size(value)) != c.PyTuple_Size(items):
        return False
    for n in range(c.PyTuple_Size(items)):
        item = c.PyList_GetItem(value, n) if is_list else c.PyTuple_GetItem(value, n)
        if not _is_like(item, _part(items, n, 1), inputs, mutables):
            return False
    return True


def _are_entries_like(table: Word, pairs: Word, inputs: Word, mutables: Word) -> Word:
    if c.PyDict_Size(table) != c.PyTuple_Size(pairs):
        return False
    found = stack(3)  # Where the walk is, a key, and its value.
    found[0] = 0
    for n in range(c.PyTuple_Size(pairs)):
        c.PyDict_Next(table, found, found + 8, found + 16)
        if not _is_same(found[1], _part(pairs, n, 0)):
            return False
        if not _is_like(found[2], _part(pairs, n, 1), inputs, mutables):
            return False
    return True


def _is_same(value: Word, known: Word) -> Word:
    """False may also mean that only Python could tell."""
    if value == known:
        return True
    kind = type_of(value)
    if kind != type_of(known):
        return False
    if kind == _FLOAT:
        return value[2] == known[2]
    is_plain = (kind == _INT) | (kind == _STR)
    return is_plain and int32(c.PyObject_RichCompareBool(value, known, _EQUAL)) == 1
