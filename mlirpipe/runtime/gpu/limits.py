"""Checks a plan against what a GPU and its driver allow."""

import math
import re
from itertools import combinations

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.driver import DeviceError, Driver, Function
from mlirpipe.runtime.program.plan import Launch, Step
from mlirpipe.sizes import Size, is_static

POINTER_ALIGNMENT = 16
"""Kernels are compiled on the promise that every buffer is aligned to this many bytes."""

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)


def check_arena_slots(step: Step, arena_bytes: Size) -> None:
    """Those that depend on run-time sizes are left to the planner."""
    in_arena = [slot for slot in step.slots if slot.space == "arena" and slot.nbytes]
    in_arena = [slot for slot in in_arena if is_static(slot.position, slot.nbytes, arena_bytes)]
    for slot in in_arena:
        if slot.position % POINTER_ALIGNMENT or slot.position + slot.nbytes > arena_bytes:
            raise InputError(f"{step} has a buffer misaligned or outside the arena")
    for first, second in combinations(in_arena, 2):
        end = min(first.position + first.nbytes, second.position + second.nbytes)
        if second in step.writes and max(first.position, second.position) < end:
            raise InputError(f"{step} writes a buffer that overlaps another of its own")


def check_architecture(target: str, driver: Driver) -> None:
    match = re.fullmatch(r"sm_(\d+)(a?)", target)
    if not match:
        raise InputError(f"this program was compiled for {target!r}, which is not a GPU")
    if int(match[1]) > driver.limits.capability:
        raise InputError(
            f"this program was compiled for {target}, but the GPU is the older "
            f"sm_{driver.limits.capability}: compile it again for that architecture"
        )
    if match[2] and int(match[1]) != driver.limits.capability:
        raise InputError(
            f"this program was compiled for {target}, whose instructions "
            f"sm_{driver.limits.capability} lacks: compile it again, or for sm_{match[1]}"
        )


def check_ptx_version(ptx: bytes, driver: Driver) -> None:
    match = re.search(rb"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if not match:
        raise InputError("a kernel's code is not PTX")
    major, minor = int(match[1]), int(match[2])
    # PTX 7.x came with CUDA 11.x, and so on, except that 8.5 served both CUDA 12.5 and 12.6.
    needed = (major + 4, minor + 1 if major == 8 and minor >= 6 else minor)
    if needed > driver.limits.cuda_version:
        raise InputError(
            f"this program is PTX {major}.{minor}, which needs a driver for CUDA "
            f"{needed[0]}.{needed[1]}; this one is for "
            f"{'.'.join(map(str, driver.limits.cuda_version))}"
        )


def check_grid(grid: tuple[Size, ...]) -> None:
    if any(size > most for size, most in zip(grid, MAX_GRID, strict=True)):
        raise DeviceError(f"its grid {grid} exceeds the limit of {MAX_GRID}")


def resident_blocks(launch: Launch, driver: Driver) -> int:
    """For a persistent launch. Two small blocks on a multiprocessor hide each other's epilogues."""
    is_small = (
        math.prod(launch.block) <= 256
        and 2 * launch.dynamic_shared_bytes < driver.limits.shared_bytes
    )
    return driver.limits.multiprocessors * (1 + is_small)


def check_launch(launch: Launch, function: Function, driver: Driver) -> None:
    check_grid(launch.grid)
    too_long = any(size > most for size, most in zip(launch.block, MAX_BLOCK, strict=True))
    if too_long or not 0 < math.prod(launch.block) <= function.max_threads:
        raise DeviceError(
            f"its block {launch.block} must have 1 to {function.max_threads} threads, "
            f"within {MAX_BLOCK}"
        )
    shared = function.static_shared_bytes + launch.dynamic_shared_bytes
    if shared > driver.limits.shared_bytes:
        raise DeviceError(
            f"it needs {shared} bytes of shared memory, and this GPU gives a block "
            f"{driver.limits.shared_bytes}: compile it for sm_{driver.limits.capability}"
        )
