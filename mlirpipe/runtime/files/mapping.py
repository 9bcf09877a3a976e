"""Maps a file into memory, and keeps what is mapped from changing.

A file that is renamed over or deleted stays as it was for those who have it mapped. One that is
written in place, as by `cp`, would not. So the mapping holds a lease on its file: Linux then makes
a writer wait while a thread here puts a private copy in the mapping's place.
"""

import ctypes
import fcntl
import mmap
import os
import signal
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu.native.layout import HUGE_PAGE
from mlirpipe.runtime.files.pages import releasable
from mlirpipe.runtime.files.threads import on_threads

_LEAST_SHARED = 1 << 20
"""A smaller file is copied at once."""
_F_SETOWN_EX, _F_OWNER_TID, _MAP_FIXED, _MREMAP_TO_ADDRESS = 15, 0, 0x10, 3
_MADV_POPULATE_WRITE = 23
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_NOTICE = signal.SIGURG
"""It goes to the watching thread alone, and is ignored by default."""

_c = ctypes.CDLL(None, use_errno=True)
_c.mmap.restype = _c.mremap.restype = _c.munmap.restype = ctypes.c_long
_c.mmap.argtypes, _c.mremap.argtypes = [ctypes.c_long] * 6, [ctypes.c_long] * 5
_c.munmap.argtypes, _c.madvise.argtypes = [ctypes.c_long] * 2, [ctypes.c_long] * 3


class MappedFile:
    """`verify` is called if the file may have changed, and must raise an error if it has."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - it lasts as the mapping does
        self.verify: Callable[[MappedFile], object] = lambda _: None
        self._stamp = self._present_stamp()
        self.nbytes, self._is_private = self._stamp[0], False
        self._length = max(self.nbytes, 1)
        self._address = _checked(_map(0, self._length, 0, self._file.fileno()))
        weakref.finalize(self, _close, self._file, self._address, self._length).atexit = False
        self.is_safe = self.nbytes >= _LEAST_SHARED and self._lease()
        """Whether nothing can change it. Only a file's owner gets a lease, and none on NFS."""
        if self.nbytes < _LEAST_SHARED:
            self._make_private()

    @property
    def memory(self) -> np.ndarray:
        """The file's bytes, which keep it mapped."""
        data: Any = (ctypes.c_uint8 * self.nbytes).from_address(self._address)
        data.owner = self
        return np.frombuffer(data, np.uint8)

    def check(self) -> None:
        """Call it before reading a file that is not safe."""
        if (stamp := self._present_stamp()) != self._stamp:
            if stamp[0] < self.nbytes and not self._is_private:
                self._make_private()
            self.verify(self)
            self._stamp = stamp
        self.is_safe |= self._is_private

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _lease(self) -> bool:
        with forks.native_state, suppress(OSError):
            fcntl.fcntl(self._file, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher()))
            fcntl.fcntl(self._file, fcntl.F_SETSIG, _NOTICE)
            _leased[self._address] = weakref.ref(self)
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return True
        _leased.pop(self._address, None)
        return False

    def _make_private(self) -> None:
        """The pages change in one step, so kernels may be reading them meanwhile."""
        copy = _checked(_map(0, self._length, mmap.MAP_ANONYMOUS, -1))
        view, done = memoryview((ctypes.c_uint8 * self.nbytes).from_address(copy)), 0
        while count := os.preadv(self._file.fileno(), [view[done:]], done):
            done += count
        _checked(_c.mremap(copy, self._length, self._length, _MREMAP_TO_ADDRESS, self._address))
        self._is_private, self.is_safe = True, self._present_stamp() == self._stamp

    def _give_way(self) -> None:
        if fcntl.fcntl(self._file, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            _leased.pop(self._address, None)
            self.is_safe = False
            with suppress(OSError):  # With no memory for a copy, `check` refuses later calls.
                self._make_private()
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _lease_anew(self) -> None:
        """In a forked child, which must hold nothing of its parent's lease."""
        self.is_safe = False
        with suppress(OSError), open(f"/proc/self/fd/{self._file.fileno()}", "rb") as own:
            os.dup2(own.fileno(), self._file.fileno(), inheritable=False)
            _map(self._address, self._length, _MAP_FIXED, own.fileno())
            self.is_safe = self._lease() and self._present_stamp() == self._stamp


def map_sealed(path: str | os.PathLike[str]) -> np.ndarray | None:
    """The bytes of a file that is only ever replaced or deleted. It keeps no descriptor open.

    None where Linux grants no lease, since another user or machine could take the pages away.
    """
    with open(path, "rb", buffering=0) as file:
        return map_whole(file) if grants_lease(file) else None


def grants_lease(file: BinaryIO) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, _NOTICE)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK if file.writable() else fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True


def map_whole(file: BinaryIO, sharing: int = mmap.MAP_PRIVATE) -> np.ndarray:
    """The bytes of a file that is not empty. Their pages are `releasable`."""
    length = os.fstat(file.fileno()).st_size
    address = _checked(_c.mmap(0, length, _READ_WRITE, sharing, file.fileno(), 0))
    data: Any = (ctypes.c_uint8 * length).from_address(address)
    weakref.finalize(data, _c.munmap, address, length).atexit = False
    data.pages = releasable(address, address + length)
    _c.madvise(address, length, mmap.MADV_HUGEPAGE)  # Only some file systems have them.
    return np.frombuffer(data, np.uint8)


def map_to_fill(file: BinaryIO, nbytes: int) -> np.ndarray:
    """Gives an empty file this size, and maps it so that writes go to the file.

    A write that found the disk full would kill the process, so every page is claimed here.
    """
    os.posix_fallocate(file.fileno(), 0, nbytes)
    memory = map_whole(file, mmap.MAP_SHARED)

    def claim(start: int) -> None:
        length = min(HUGE_PAGE, nbytes - start)
        _checked(_c.madvise(memory.ctypes.data + start, length, _MADV_POPULATE_WRITE))

    on_threads(claim, range(0, nbytes, HUGE_PAGE))
    return memory


def seal(memory: np.ndarray, file: BinaryIO) -> None:
    """Makes what `map_to_fill` gave into what `map_sealed` gives, with no page resident."""
    # Nobody gets a lease while a file is mapped through a descriptor that can write.
    with open(f"/proc/self/fd/{file.fileno()}", "rb", buffering=0) as reader:
        _checked(_map(memory.ctypes.data, len(memory), _MAP_FIXED, reader.fileno()))
    _c.madvise(memory.ctypes.data, len(memory), mmap.MADV_HUGEPAGE)


def _map(address: int, length: int, flags: int, descriptor: int) -> int:
    """Pages are writable only because torch has no read-only tensors. Nothing writes to them."""
    return _c.mmap(address, length, _READ_WRITE, mmap.MAP_PRIVATE | flags, descriptor, 0)


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return address


def _close(file: BinaryIO, address: int, length: int) -> None:
    _leased.pop(address, None)
    _c.munmap(address, length)
    file.close()


_leased: dict[int, weakref.ref[MappedFile]] = {}
"""By address."""
_watchers: dict[int, int] = {}
"""By process, the id of its watching thread."""


def _watcher() -> int:
    if os.getpid() not in _watchers:
        thread = threading.Thread(target=_watch, name="mlirpipe leases", daemon=True)
        # It must start with the signal blocked, or an early one would be lost.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [_NOTICE])
        thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        _watchers[os.getpid()] = thread.native_id or 0
    return _watchers[os.getpid()]


def _watch() -> None:
    while signal.sigwait([_NOTICE]):
        _each_leased(MappedFile._give_way)


def _each_leased(method: Callable[[MappedFile], None]) -> None:
    for reference in list(_leased.values()):
        if file := reference():
            method(file)


os.register_at_fork(after_in_child=lambda: _each_leased(MappedFile._lease_anew))
