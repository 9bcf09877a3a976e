"""The memory of running plans. It is kept between calls, because fresh pages cost a fault each.

All the plans of a process share the idle arenas. Those lie on shelves that are read and written
with one atomic swap, so there is no lock for a fork to leave held.
"""

from __future__ import annotations

import mmap

from mlirpipe.runtime.cpu.native.language import (
    Static,
    Struct,
    Word,
    address,
    atomic_add,
    atomic_swap,
    c,
)
from mlirpipe.runtime.cpu.native.layout import HUGE_PAGE, PAGE

SHELVES = 64
_PATIENCE = 256
"""An arena is freed when in so many runs of plans, none has needed a quarter of it."""
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_idle, _runs = Static(SHELVES), Static(1)


class Arena(Struct):
    """It lies in the first page of its own mapping."""

    start: Word
    capacity: Word
    mapped_bytes: Word
    last_needed: Word


def take_from(shelves: Word) -> Word:
    """What lies on the first shelf that is not empty, or 0."""
    for n in range(SHELVES):
        item = atomic_swap(address(shelves[n]), 0)
        if item:
            return item
    return 0


def put_on(shelves: Word, item: Word) -> Word:
    """The others move along. Returns the one for which no shelf is left, or 0."""
    for n in range(SHELVES):
        item = atomic_swap(address(shelves[n]), item)
        if not item:
            break
    return item


def whole_pages(nbytes: Word) -> Word:
    return (nbytes + PAGE - 1) & -PAGE


def take_arena(nbytes: Word) -> Word:
    """0 if there is not so much memory, and then the idle arenas are as they were."""
    run = atomic_add(_runs, 1)
    if run % _PATIENCE == 0:
        free_arenas(run - _PATIENCE)
    arena = take_from(_idle)
    if not arena or arena.capacity < nbytes:
        # With room to spare, as sizes often rise step by step. Untouched pages cost nothing.
        larger = _map(whole_pages(nbytes + nbytes // 4))
        if not larger:
            give_arena_back(arena)
            return 0
        _unmap(arena)
        arena = larger
    if nbytes >= arena.capacity // 4 or arena.capacity < HUGE_PAGE:
        arena.last_needed = run
    return arena


def give_arena_back(arena: Word) -> Word:
    _unmap(put_on(_idle, arena))


def free_arenas(run: Word) -> Word:
    """The idle ones that have not been needed since that run."""
    for n in range(SHELVES):
        arena = atomic_swap(address(_idle[n]), 0)
        if arena and arena.last_needed >= run:
            arena = atomic_swap(address(_idle[n]), arena)
        _unmap(arena)


def _map(capacity: Word) -> Word:
    """A large one is in huge pages, where streaming misses the TLB less."""
    alignment = HUGE_PAGE if capacity >= HUGE_PAGE else PAGE
    arena = c.mmap(0, capacity + alignment, _READ_WRITE, _ANONYMOUS, -1, 0)
    if arena == -1:
        return 0
    arena.start = (arena + alignment) & -alignment
    arena.capacity, arena.mapped_bytes = capacity, capacity + alignment
    advise_huge_pages(arena.start, capacity)
    return arena


def advise_huge_pages(start: Word, nbytes: Word) -> Word:
    """It is only advice, which a Linux that was built without them refuses."""
    first, end = (start + HUGE_PAGE - 1) & -HUGE_PAGE, (start + nbytes) & -HUGE_PAGE
    if first < end:
        c.madvise(first, end - first, mmap.MADV_HUGEPAGE)


def _unmap(arena: Word) -> Word:
    if arena:
        c.munmap(arena, arena.mapped_bytes)
