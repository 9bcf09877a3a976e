"""Runs code for the level with AMX on any CPU with AVX2, using what hardware there is.

The kernels' LLVM IR is the level's own. LLVM narrows its vectors for the host, the intrinsics of
AVX-512 become plain IR, and `amx_traps.c` does the tile instructions in the real object code.
"""

import ctypes
import re
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from mlirpipe.cpu.lowering import codegen
from mlirpipe.cpu.machines.machine import LEVELS
from mlirpipe.runtime.cpu import architectures
from mlirpipe.runtime.cpu.architectures import TILE_FEATURES

LEVEL = "x86-64-v4-amx"
HOST = dict(architectures.host_features())
MISSING = {feature for feature in LEVELS[LEVEL].features if not HOST.get(feature)}


def _every(step, first, value, kind):
    lanes = ", ".join(f"i32 {first + step * n}" for n in range(16))
    whole = f"<{16 * step} x {kind}>"
    return f"shufflevector {whole} {value}, {whole} poison, <16 x i32> <{lanes}>"


def _dot(add, multiply, kind, step, order, widening):
    """Adds the products in each word to %0, in this order."""
    lines = [*widening, f"%all = {multiply} <{16 * step} x {kind}> %left, %right"]
    total = "%0"
    for n in order:
        lines += [f"%part{n} = {_every(step, n, '%all', kind)}"]
        lines += [f"%sum{n} = {add} <16 x {kind}> {total}, %part{n}"]
        total = f"%sum{n}"
    return [*lines, f"ret <16 x {kind}> {total}"]


def _from_bf16(name, value):
    return [
        f"%{name}.bits = bitcast <32 x bfloat> {value} to <32 x i16>",
        f"%{name}.low = zext <32 x i16> %{name}.bits to <32 x i32>",
        f"%{name}.high = shl <32 x i32> %{name}.low, splat (i32 16)",
        f"%{name} = bitcast <32 x i32> %{name}.high to <32 x float>",
    ]


def _looked_up():
    lines, vector = ["%places = and <16 x i32> %1, splat (i32 15)"], "poison"
    for n in range(16):
        lines += [f"%at{n} = extractelement <16 x i32> %places, i32 {n}"]
        lines += [f"%is{n} = extractelement <16 x float> %0, i32 %at{n}"]
        lines += [f"%to{n} = insertelement <16 x float> {vector}, float %is{n}, i32 {n}"]
        vector = f"%to{n}"
    return [*lines, f"ret <16 x float> {vector}"]


_BYTES = ["%left = zext <64 x i8> %1 to <64 x i32>", "%right = sext <64 x i8> %2 to <64 x i32>"]
_HALVES = [*_from_bf16("left", "%1"), *_from_bf16("right", "%2")]
_BODIES = {
    "avx512.vpdpbusd.512": _dot("add", "mul", "i32", 4, range(4), _BYTES),
    "avx512bf16.dpbf16ps.512": _dot("fadd", "fmul", "float", 2, (1, 0), _HALVES),
    "avx512bf16.cvtneps2bf16.512": [
        "%narrow = fptrunc <16 x float> %0 to <16 x bfloat>",
        "ret <16 x bfloat> %narrow",
    ],
    "avx512.permvar.sf.512": _looked_up(),
}
KNOBS = {"result.dot": 0}
"""The other dot instructions have no plain IR here."""


def _plain(text):
    for name, body in _BODIES.items():
        definition = rf"define internal \1 @{name}\2 {{ " + "\n".join(body) + " }"
        text = re.sub(rf"declare (.*) @llvm\.x86\.{name}(\(.*\)).*", definition, text)
        text = text.replace(f"@llvm.x86.{name}", f"@{name}")
    return text


def _narrowed(cpu):
    def runnable(features):
        return tuple(name for name in features if name not in MISSING or name in TILE_FEATURES)

    return replace(cpu, features=runnable(cpu.features), extras=runnable(cpu.extras))


@contextmanager
def emulating(folder):
    """Yields the library that does AMX's instructions, or None where the CPU does."""
    object_code, traps = codegen.object_code, None
    with ExitStack() as stack:

        def patch(module, name, value):
            stack.enter_context(mock.patch.object(module, name, value))

        patch(architectures, "host_features", lambda: HOST | dict.fromkeys(MISSING, True))
        if MISSING.difference(TILE_FEATURES):
            patch(codegen, "object_code", lambda ir, cpu: object_code(_plain(ir), _narrowed(cpu)))
        if "amx-tile" in MISSING:
            source, library = Path(__file__).with_name("amx_traps.c"), Path(folder, "amx_traps.so")
            flags = ["-O2", "-fno-strict-aliasing", "-shared", "-fPIC"]
            if not library.exists():
                subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
            patch(architectures, "_may_use_tiles", lambda: True)
            (traps := ctypes.CDLL(library)).start()
            stack.callback(traps.stop)
        yield traps
