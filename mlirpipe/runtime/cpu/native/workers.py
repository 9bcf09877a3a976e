"""What each thread of a plan runs: the loop over its rows, which shares out their iterations.

A thread waits for work to be done, never for another thread, which may not be running.
"""

from mlirpipe.runtime.cpu.native.language import (
    Static,
    Word,
    atomic_add,
    atomic_load,
    atomic_swap,
    c,
    pause,
    stack,
)
from mlirpipe.runtime.cpu.native.layout import Row

LINE_WORDS = 8
"""Counters are in whole cache lines: a set for each thread, and one for the rows' progress."""
_NEIGHBOURS = 3
"""The threads whose leftover work a thread takes at once. More would contend for the counters."""
_PATIENCE = 256
"""Spins, of some tens of nanoseconds, after which a waiting thread looks for anyone's work."""
SPINS_PER_YIELD = 4096
_DONE, _ALL, _CLOCK_MONOTONIC = -1, 2**63 - 1, 1

openmp_barrier = Static(1)


def work(job: Word, thread: Word, threads: Word) -> Word:
    finished = 0
    for row in range(job.launch.row_count):
        needed = row if job.times else _row(job, row).follows
        while threads > 1 and finished < needed:
            _wait_for(job, finished, thread, threads)
            finished += 1
        if not _is_left_out(job, row):
            _take(job, row, thread, threads, min(threads, 1 + _NEIGHBOURS))


def _row(job: Word, number: Word) -> Word:
    return job.launch.parts + 8 * Row.WORDS * number


def _counter(job: Word, owner: Word, row: Word) -> Word:
    return job.counters + 8 * (owner * (job.launch.row_count // LINE_WORDS + 1) * LINE_WORDS + row)


def _is_left_out(job: Word, number: Word) -> Word:
    """All threads agree on it, since a row follows the checks of its gate."""
    row, launch = _row(job, number), job.launch
    for check in range(row.gate):
        if job.job_values[launch.table + launch.table_count + check]:
            return True
    return job.job_values[row.wanted] < 0


def _wait_for(job: Word, row: Word, thread: Word, threads: Word) -> Word:
    spins, progress = 0, _counter(job, threads, row)
    if _is_left_out(job, row):
        return
    while atomic_load(progress) != _DONE:
        pause()
        spins += 1
        if spins == _PATIENCE:
            _take(job, row, thread, threads, threads)
        if spins % SPINS_PER_YIELD == 0:
            c.sched_yield()


def _take(job: Word, number: Word, thread: Word, threads: Word, owners: Word) -> Word:
    """Each thread owns an equal run of a row's iterations, which are taken a chunk at a time.

    This does what is left of the runs of so many `owners`, starting with the thread's own.
    """
    row = _row(job, number)
    kernel, table = job.job_values[row.kernel], job.job_values + 8 * row.arguments
    scratch = job.scratch + thread * job.scratch_stride
    if not row.chunks:
        claims = _counter(job, threads + 1, row.phase * threads * LINE_WORDS)
        kernel(table, scratch, thread, threads, claims)
        barrier()
        return _finish(job, number, threads)
    if threads == 1:
        kernel(table, scratch, row.phase, 0, _ALL)
        return read_clock(job, number + 1)
    total = kernel(table, scratch, row.phase, 0, 0)
    chunks, taken = min(total // threads + 1, row.chunks), 0
    everyone = chunks * threads
    for distance in range(owners):
        owner = (thread + distance) % threads
        counter = _counter(job, owner, number)
        claim = atomic_add(counter, 1)
        while claim < chunks:
            start = (owner * chunks + claim) * total
            kernel(table, scratch, row.phase, start // everyone, (start + total) // everyone)
            taken, claim = taken + 1, atomic_add(counter, 1)
    if taken and atomic_add(_counter(job, threads, number), taken) + taken == everyone:
        _finish(job, number, threads)


def _finish(job: Word, row: Word, threads: Word) -> Word:
    read_clock(job, row + 1)
    atomic_swap(_counter(job, threads, row), _DONE)


def barrier() -> Word:
    """For kernels that share out their own work. Without OpenMP, they get one thread."""
    if openmp_barrier[0]:
        openmp_barrier[0]()


def read_clock(job: Word, position: Word) -> Word:
    if job.times:
        job.times[position] = nanoseconds()


def nanoseconds() -> Word:
    time = stack(2)
    c.clock_gettime(_CLOCK_MONOTONIC, time)
    return time[0] * 1_000_000_000 + time[1]
