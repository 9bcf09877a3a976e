"""How a library for C tests an x86-64 CPU."""

from mlirpipe.runtime.cpu.architectures import ASK_FOR_TILES, XCR0_TILES
from mlirpipe.runtime.cpu.native.language import Primitive, Word, c, stack

_cpuid = Primitive(
    '{r}.s = call {{i64, i64, i64, i64}} asm "cpuid", '
    '"={{ax}},={{bx}},={{cx}},={{dx}},{{ax}},{{cx}}"'
    "(i64 {0}, i64 {1})\n{r} = extractvalue {{i64, i64, i64, i64}} {r}.s, {2}"
)
"""leaf, subleaf, and as a literal, which of eax, ebx, ecx and edx to return."""
_saved_registers = Primitive('{r} = call i64 asm "xgetbv", "={{ax}},{{cx}},~{{dx}}"(i64 0)')
"""XCR0: a bit for each kind of register that the operating system saves."""
_OSXSAVE, _WORDS = 1 << 27, 6
_ARCH_PRCTL, _REQUEST, _TILE_DATA = ASK_FOR_TILES


def has_features(masks: Word) -> Word:
    found = stack(_WORDS)
    c.memset(found, 0, 8 * _WORDS)
    found[0] = _cpuid(1, 0, 2)
    if _cpuid(0, 0, 0) >= 7:
        found[1], found[2], found[5] = _cpuid(7, 0, 1), _cpuid(7, 0, 2), _cpuid(7, 0, 3)
        found[3] = _cpuid(7, 1, 0) if _cpuid(7, 0, 0) >= 1 else 0
    found[4] = _saved_registers() if found[0] & _OSXSAVE else 0
    lacking = 0
    for n in range(_WORDS):
        lacking |= masks[n] & (found[n] ^ -1)
    if not lacking and masks[4] & XCR0_TILES:
        lacking = c.syscall(_ARCH_PRCTL, _REQUEST, _TILE_DATA)
    return not lacking
