"""XXH64 with a seed of 0, which is about as fast as memory can be read."""

from mlirpipe.runtime.cpu.native.language import Word, load8, load32, rotate_left

_PRIME_1, _PRIME_2, _PRIME_3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
_PRIME_4, _PRIME_5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5


def checksum(words: Word, nbytes: Word) -> Word:
    first, second, third, fourth, end = _PRIME_1 + _PRIME_2, _PRIME_2, 0, -_PRIME_1, words + nbytes
    while words + 32 <= end:
        first = rotate_left(first + words[0] * _PRIME_2, 31) * _PRIME_1
        second = rotate_left(second + words[1] * _PRIME_2, 31) * _PRIME_1
        third = rotate_left(third + words[2] * _PRIME_2, 31) * _PRIME_1
        fourth = rotate_left(fourth + words[3] * _PRIME_2, 31) * _PRIME_1
        words += 32
    total = rotate_left(first, 1) + rotate_left(second, 7)
    total += rotate_left(third, 12) + rotate_left(fourth, 18)
    total = _merged(_merged(_merged(_merged(total, first), second), third), fourth)
    total = (total if nbytes >= 32 else _PRIME_5) + nbytes
    while words + 8 <= end:
        total = rotate_left(total ^ _mixed(words[0]), 27) * _PRIME_1 + _PRIME_4
        words += 8
    if words + 4 <= end:
        total = rotate_left(total ^ load32(words) * _PRIME_1, 23) * _PRIME_2 + _PRIME_3
        words += 4
    for address in range(words, end):
        total = rotate_left(total ^ load8(address) * _PRIME_5, 11) * _PRIME_1
    total = (total ^ total >> 33) * _PRIME_2
    total = (total ^ total >> 29) * _PRIME_3
    return total ^ total >> 32


def _merged(total: Word, lane: Word) -> Word:
    return (total ^ _mixed(lane)) * _PRIME_1 + _PRIME_4


def _mixed(word: Word) -> Word:
    return rotate_left(word * _PRIME_2, 31) * _PRIME_1
