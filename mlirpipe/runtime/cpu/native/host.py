"""What the interpreter asks of its caller. Each returns a `Failure`.

These do nothing. `python_host` replaces them all, and `c_host` those that are not about objects.
"""

from mlirpipe.runtime.cpu.native.language import Word


def take_input(frame: Word, tensor: Word, position: Word) -> Word: ...


def take_object(frame: Word, tensor: Word, position: Word) -> Word: ...


def accept(frame: Word) -> Word: ...


def make_object(frame: Word, tensor: Word) -> Word:
    """Give memory to a tensor that has its layout. A host with no objects need do nothing."""


def drop_object(frame: Word, handle: Word) -> Word: ...


def copy_object(frame: Word, tensor: Word, source: Word) -> Word:
    """Where one of the two has a handle. Native code may be unable to read the source, or slow."""


def clone_object(frame: Word, tensor: Word, source: Word) -> Word: ...


def read_object(frame: Word, tensor: Word, result: Word) -> Word: ...


def call_object(frame: Word, tensor: Word, position: Word, operands: Word, count: Word) -> Word: ...


def give_results(frame: Word, operands: Word, count: Word) -> Word: ...


def blame(frame: Word, tensor: Word) -> Word:
    """The call is about to fail because of this tensor."""


def poll(frame: Word) -> Word:
    """In each round of a loop, so that it can be interrupted."""


def begin_long_work(frame: Word) -> Word:
    """Set `frame.threads`, and let the host's other threads go on."""


def run_on_team(frame: Word, job: Word, threads: Word) -> Word:
    """Call `workers.work` on at most so many threads."""
