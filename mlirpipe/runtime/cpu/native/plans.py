"""Runs one plan: takes an arena, fills in the kernels' arguments, and starts the threads."""

from mlirpipe.runtime.cpu.native import arenas, host, workers
from mlirpipe.runtime.cpu.native.language import Word, c, product_overflows, stack
from mlirpipe.runtime.cpu.native.layout import ARENA, Failure, Job, Row

SERIAL_BYTES = 128 << 10
"""A plan that touches no more runs on the calling thread. ATen's grain is this much float32."""
SERIAL_FLOPS = 1 << 17
"""Unless it computes more than this, which takes a core a few microseconds."""
_BEYOND_ANY_MEMORY = 1 << 56


def run_plan(frame: Word, launch: Word) -> Word:
    values, threads = frame.values, 1
    if values[launch.flops] > SERIAL_FLOPS or values[launch.traffic] > SERIAL_BYTES:
        failure = host.begin_long_work(frame)
        if failure:
            return failure
        threads = frame.threads
    most = max(values[launch.arena_bytes], values[launch.scratch_bytes])
    if product_overflows(most, threads) or most * threads > _BEYOND_ANY_MEMORY:
        return Failure.OUT_OF_MEMORY
    arena_bytes = arenas.whole_pages(values[launch.arena_bytes])
    scratch_bytes = arenas.whole_pages(values[launch.scratch_bytes])
    counter_bytes = (threads + 1) * launch.counter_bytes
    arena = arenas.take_arena(arena_bytes + threads * scratch_bytes + counter_bytes)
    if not arena:
        return Failure.OUT_OF_MEMORY
    values[ARENA], job = arena.start, stack(Job.WORDS)
    job.launch, job.job_values, job.times = launch, values, values[launch.clock]
    job.scratch, job.scratch_stride = arena.start + arena_bytes, scratch_bytes
    job.counters = job.scratch + threads * scratch_bytes
    c.memset(job.counters, 0, counter_bytes)
    terms = launch.parts + 8 * Row.WORDS * launch.row_count
    _fill_table(values, values + 8 * launch.table, terms, launch.table_count)
    workers.read_clock(job, 0)
    if threads == 1 and not launch.is_in_step:
        workers.work(job, 0, 1)
    else:
        host.run_on_team(frame, job, threads)
    arenas.give_arena_back(arena)
    for check in range(launch.check_count):
        status = values[launch.table + launch.table_count + check]
        if status:
            return terms[2 * launch.table_count + check] + status - 1
    return 0


def _fill_table(values: Word, table: Word, terms: Word, count: Word) -> Word:
    for n in range(count):
        first, second = values[terms[2 * n]], terms[2 * n + 1]
        if second >= 0:
            table[n] = first + values[second]
        else:
            # A kernel may read from an empty tensor what it then does not use.
            table[n] = first if first else values[ARENA]
