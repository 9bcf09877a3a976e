"""The instructions of a native entry, and the records that its modules share.

A call has a frame of words, called values. An instruction is its `Op`, its length, and operands,
most of which are positions among those values: of a number, or of a `Tensor` that starts there.
"""

from __future__ import annotations

import enum

from mlirpipe.runtime.cpu.native.language import Struct, Trailing, Word


class Op(enum.IntEnum):
    """With their operands. A `layout` is a kind, a rank, and a size and a stride for each dim."""

    ADD, MULTIPLY, FLOOR, LARGER = range(4)
    """result, left, right"""
    SIZE = enum.auto()
    """result, tensor, dim"""
    ITEM = enum.auto()
    """result, tensor: the value of its one element"""
    REQUIRE = enum.auto()
    """margin, failure: fails if the margin is negative"""
    EXPECT = enum.auto()
    """tensor, failure, `Strides`, layout"""
    APART = enum.auto()
    """Pairs of a tensor and a failure, which is 0 unless it is written: it must overlap no other"""
    INPUT, OBJECT = enum.auto(), enum.auto()
    """tensor, position: among the call's inputs, or among the objects that the host keeps"""
    ACCEPT = enum.auto()
    """The program serves this call. Up to here, a failure only means that another may"""
    PLACE = enum.auto()
    """tensor, address, layout"""
    MAKE = enum.auto()
    """tensor, whether the host will need it, layout"""
    VIEW = enum.auto()
    """tensor, base, offset, layout"""
    DENSE = enum.auto()
    """tensor, source, failure, layout: the source itself if it has this layout, or else a copy"""
    CLONE = enum.auto()
    """tensor, whether the host will need it, source"""
    COPY, MOVE = enum.auto(), enum.auto()
    """tensor, source"""
    BACK_UP = enum.auto()
    """tensor, source: a small source is copied, and is put back if the call fails"""
    RELEASE = enum.auto()
    """tensors"""
    PLAN = enum.auto()
    """a `Launch`"""
    CALL = enum.auto()
    """tensor, object, operands: a number's position is given negated"""
    JUMP = enum.auto()
    """condition, distance: jumps if the condition is zero"""
    RETURN = enum.auto()
    """operands, as for CALL"""


class Strides(enum.IntEnum):
    """Which of a tensor's strides must be as expected."""

    NONE, OF_LONG_DIMS, ALL = range(3)


class Failure(enum.IntEnum):
    """A program numbers its own failures after these."""

    NONE, IN_HOST, OUT_OF_MEMORY, BAD_DIVISOR = range(4)


ZERO, ONE, VALUES, ARENA = range(4)
"""The first values: 0, 1, the address of the values, and that of the running plan's arena."""

INT, UINT, FLOAT, BFLOAT, BOOL = 0, 1, 2, 4, 6
CPU, CUDA = 1, 2
"""As in DLPack. A tensor's kind is its dtype's code, bits and lanes, then its device and number."""
DEVICE_SHIFT, DEVICE_NUMBER_SHIFT = 32, 40
PAGE, HUGE_PAGE = 4096, 2 << 20


class Image(Struct):
    """A program as the interpreter reads it."""

    code: Word
    initial: Word
    """The values before the first tensor: numbers, and addresses of kernels and weights."""
    value_count: Word
    first_tensor: Word
    tensor_words: Word
    """The values from `first_tensor` on are tensors, each of so many words."""
    last_use: Word


class Frame(Struct):
    """One call."""

    image: Word
    is_accepted: Word
    threads: Word
    is_plain: Word
    """Whether tensors come and go as the `arguments.Argument`s of the next two fields."""
    plain_inputs: Word
    plain_outputs: Word
    inputs: Word
    outputs: Word
    """These two and the rest belong to the host."""
    objects: Word
    adapter: Word
    mode: Word
    thread_state: Word
    last_poll: Word
    values: Trailing


class Tensor(Struct):
    data: Word
    """0 if it has no elements."""
    kind: Word
    rank: Word
    is_readable: Word
    """Whether native code can read its elements at `data`."""
    handle: Word
    """The host's object for it, if there is one. It need not be a tensor."""
    block: Word
    """Memory from `malloc` that it owns."""
    base: Word
    """The tensor that it is a view of."""
    is_alias: Word
    """Whether it only stands for its base, as what `Op.DENSE` gives usually does."""
    original: Word
    """The tensor that it is a backup of."""
    dims: Trailing
    """A size and a stride for each."""


class Launch(Struct):
    """The operands of `Op.PLAN`. The first six are positions of values."""

    arena_bytes: Word
    scratch_bytes: Word
    flops: Word
    traffic: Word
    clock: Word
    """If its value is not 0, each row's end is written there, in nanoseconds, after the start."""
    table: Word
    """The kernels' arguments are put here, and are followed by a status word for each check."""
    counter_bytes: Word
    is_in_step: Word
    """Whether any kernel shares out its own work, as those of saved programs of version 1 do."""
    table_count: Word
    check_count: Word
    row_count: Word
    parts: Trailing
    """The rows; two values to add for each argument; and the first failure of each check.

    The second of the two is -1 for a tensor's data.
    """


class Row(Struct):
    """One phase of one step."""

    kernel: Word
    arguments: Word
    wanted: Word
    """These three are positions of values. The row is left out if this one is negative."""
    phase: Word
    chunks: Word
    """Into how many a thread's share is cut. With 0 the kernel shares out its own work, and
    `phase` says which counters it does that with."""
    follows: Word
    """It starts once so many rows are done."""
    gate: Word
    """It is left out if any of so many checks has failed."""


class Job(Struct):
    """One run of a plan, as its threads see it."""

    launch: Word
    job_values: Word
    scratch: Word
    scratch_stride: Word
    counters: Word
    times: Word
