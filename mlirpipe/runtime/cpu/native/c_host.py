"""A C program as the interpreter's host: the functions that `model.h` declares.

There are no objects, so every tensor's memory is from `malloc` or in the file of weights.
"""

from __future__ import annotations

import enum
import mmap
import os

from mlirpipe.runtime.cpu.native import arenas, interpreter, pool
from mlirpipe.runtime.cpu.native.arguments import ARGUMENT_BYTES
from mlirpipe.runtime.cpu.native.checksum import checksum
from mlirpipe.runtime.cpu.native.language import (
    Static,
    Struct,
    Trailing,
    Word,
    address,
    atomic_add,
    atomic_load,
    atomic_swap,
    c,
    int32,
    stack,
)
from mlirpipe.runtime.cpu.native.layout import Failure, Frame, Image

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_STAT_WORDS, _MUTEX_WORDS, _CPU_SET_WORDS = 32, 8, 16
_SIZE, _SECONDS, _NANOSECONDS = 6, 11, 12
"""The words of Linux's `struct stat` with the size and the time of the last write."""

_open_models = Static(1)


class Status(enum.IntEnum):
    OK, CANNOT_READ, DAMAGED, WRONG_CPU, BAD_INPUT, OUT_OF_RANGE, OUT_OF_MEMORY = range(7)


class Library(Struct):
    """What `export_library` writes into the object file."""

    file_bytes: Word
    file_checksum: Word
    cpu_bits: Word
    """The masks for `has_features`."""
    cpu_complaint: Word
    programs: Word
    program_count: Word
    output_count: Word
    has_state: Word
    generating: Word
    """For a generator, its `loop.c_entry.Generating`."""


class Exported(Struct):
    template: Word
    """An `Image`, in whose initial values a weight is an offset into the file."""
    weight_positions: Word
    weight_count: Word
    failures: Word
    """A `Status` and a message for each."""


class Model(Struct):
    mapping: Word
    descriptor: Word
    written_at: Word
    thread_limit: Word
    images: Word
    loop: Word
    lock: Trailing


def open_model(path: Word, result: Word, message: Word) -> Word:
    exported, result[0] = library(), 0
    if not has_features(exported.cpu_bits):
        return report(message, Status.WRONG_CPU, exported.cpu_complaint)
    model = c.calloc(Model.WORDS + _MUTEX_WORDS, 8)
    if not model:
        return report(message, Status.OUT_OF_MEMORY, "there is not enough memory")
    atomic_add(_open_models, 1)
    c.pthread_mutex_init(model.lock, 0)
    model.thread_limit = _usable_cpus()
    status = _map_weights(model, path, message)
    if not status and not _link_programs(model):
        status = report(message, Status.OUT_OF_MEMORY, "there is not enough memory")
    if status:
        close_model(model)
        return status
    result[0] = model
    return Status.OK


def set_threads(model: Word, threads: Word) -> Word:
    atomic_swap(
        address(model.thread_limit), int32(threads) if int32(threads) > 0 else _usable_cpus()
    )


def run_model(model: Word, inputs: Word, outputs: Word, message: Word) -> Word:
    exported = library()
    c.memset(outputs, 0, exported.output_count * ARGUMENT_BYTES)
    if exported.has_state:
        c.pthread_mutex_lock(model.lock)
    status = check_file(model, message)
    if not status:
        status = _run_first(model, inputs, outputs, message)
    if exported.has_state:
        c.pthread_mutex_unlock(model.lock)
    if status:
        free_outputs(outputs)
    return status


def free_outputs(outputs: Word) -> Word:
    for n in range(library().output_count):
        output = outputs + n * ARGUMENT_BYTES
        c.free(output.elements)
        output.elements = 0


def reset_model(model: Word) -> Word:
    """State is the pages that have been written. Dropped, they are read from the file again."""
    c.pthread_mutex_lock(model.lock)
    if library().has_state:
        c.madvise(model.mapping, library().file_bytes, mmap.MADV_DONTNEED)
    c.pthread_mutex_unlock(model.lock)


def close_model(model: Word) -> Word:
    if not model:
        return
    free_loop(model)
    for n in range(library().program_count if model.images else 0):
        c.free(model.images[n])
    if model.mapping:
        c.munmap(model.mapping, library().file_bytes)
    if model.descriptor >= 0:
        c.close(model.descriptor)
    c.free(model.images)
    c.free(model)
    if atomic_add(_open_models, -1) == 1:
        pool.end_pool()
        arenas.free_arenas((1 << 63) - 1)


def free_loop(model: Word) -> Word:
    """A generator replaces this."""


def library() -> Word:
    return c.mlirpipe_library


def report(message: Word, status: Word, text: Word) -> Word:
    if message:
        message[0] = text
    return status


def has_features(masks: Word) -> Word:
    """Each architecture replaces this."""


def _usable_cpus() -> Word:
    cpus, count = stack(_CPU_SET_WORDS), 0
    if int32(c.sched_getaffinity(0, 8 * _CPU_SET_WORDS, cpus)):
        return int32(c.get_nprocs())
    for bit in range(64 * _CPU_SET_WORDS):
        count += cpus[bit // 64] >> bit % 64 & 1
    return count


def _map_weights(model: Word, path: Word, message: Word) -> Word:
    nbytes = library().file_bytes
    model.descriptor = int32(c.open(path, os.O_RDONLY | os.O_CLOEXEC))
    if model.descriptor < 0:
        return report(message, Status.CANNOT_READ, "cannot open the file of weights; see errno")
    pages = c.mmap(0, nbytes, _READ_WRITE, mmap.MAP_PRIVATE, model.descriptor, 0)
    if pages == -1:
        return report(message, Status.CANNOT_READ, "cannot map the file of weights; see errno")
    model.mapping, model.written_at = pages, -1
    return check_file(model, message)


def check_file(model: Word, message: Word) -> Word:
    """A file that has been written since it was last checked is read whole."""
    exported, status = library(), stack(_STAT_WORDS)
    is_whole = not int32(c.fstat(model.descriptor, status)) and status[_SIZE] == exported.file_bytes
    written_at = status[_SECONDS] * 1_000_000_000 + status[_NANOSECONDS] if is_whole else 0
    if is_whole and written_at == atomic_load(address(model.written_at)):
        return Status.OK
    # The model's own mapping would show the state that calls have written.
    pages = -1
    if is_whole:
        pages = c.mmap(0, status[_SIZE], mmap.PROT_READ, mmap.MAP_SHARED, model.descriptor, 0)
    if pages != -1:
        is_whole = checksum(pages, exported.file_bytes) == exported.file_checksum
        c.munmap(pages, exported.file_bytes)
    if pages == -1 or not is_whole:
        text = "the file of weights is damaged, was overwritten, or belongs to another export"
        return report(message, Status.DAMAGED, text)
    atomic_swap(address(model.written_at), written_at)
    return Status.OK


def _link_programs(model: Word) -> Word:
    exported = library()
    model.images = c.calloc(exported.program_count, 8)
    for n in range(exported.program_count if model.images else 0):
        program = exported.programs + 8 * Exported.WORDS * n
        count = program.template.first_tensor
        image = c.malloc(8 * (Image.WORDS + count))
        if not image:
            return False
        model.images[n] = c.memcpy(image, program.template, 8 * Image.WORDS)
        image.initial = c.memcpy(image + 8 * Image.WORDS, program.template.initial, 8 * count)
        for weight in range(program.weight_count):
            image.initial[program.weight_positions[weight]] += model.mapping
    return model.images


def _run_first(model: Word, inputs: Word, outputs: Word, message: Word) -> Word:
    """If no program serves the call, the first one says why."""
    exported, frame, reason = library(), stack(Frame.WORDS), library().programs
    for n in range(exported.program_count):
        c.memset(frame, 0, 8 * Frame.WORDS)
        frame.image, frame.plain_inputs, frame.plain_outputs = model.images[n], inputs, outputs
        frame.is_plain = True
        frame.threads = atomic_load(address(model.thread_limit))
        program = exported.programs + 8 * Exported.WORDS * n
        failure = interpreter.run(frame)
        if not failure:
            return Status.OK
        if frame.is_accepted or n == 0:
            reason = program.failures + 16 * failure
        if frame.is_accepted:
            break
    return report(message, reason[0], reason[1])


def run_on_team(frame: Word, job: Word, threads: Word) -> Word:
    return pool.run_on_pool(job, threads)


def copy_object(frame: Word, tensor: Word, source: Word) -> Word:
    return Failure.IN_HOST
