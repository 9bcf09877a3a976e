"""Hashes memory at its own speed, on all threads."""

from collections.abc import Sequence

import numpy as np
import xxhash

from mlirpipe.runtime.files.pages import release
from mlirpipe.runtime.files.threads import on_threads

_PIECE_BYTES = 1 << 20
"""A block's hash is that of its pieces' hashes, so it is the same on any number of threads."""
_RESIDENT_BYTES = 64 << 20
"""How much of a mapped file is read before its pages are given back."""


def hash_blocks(blocks: Sequence[np.ndarray], releases: bool = True) -> list[str]:
    """128 bits for each vector of bytes. With `releases`, a mapped file does not stay resident."""
    states = [[xxhash.xxh3_128() for _ in range(0, len(block), _PIECE_BYTES)] for block in blocks]

    def hash_piece(place: tuple[int, int]) -> None:
        number, piece = place
        block, start = blocks[number], piece * _PIECE_BYTES
        # Unlike the one-step functions, it releases the GIL.
        states[number][piece].update(block[start : start + _PIECE_BYTES].data)

    places = [(number, piece) for number, each in enumerate(states) for piece in range(len(each))]
    step = _RESIDENT_BYTES // _PIECE_BYTES
    for batch in (places[first : first + step] for first in range(0, len(places), step)):
        on_threads(hash_piece, batch)
        for number, last in dict(batch).items() if releases else ():
            first = batch[0][1] if number == batch[0][0] else 0
            release(blocks[number][first * _PIECE_BYTES : (last + 1) * _PIECE_BYTES])
    return [xxhash.xxh3_128_hexdigest(b"".join(s.digest() for s in each)) for each in states]
