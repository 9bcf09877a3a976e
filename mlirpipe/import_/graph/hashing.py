"""Hashes memory at its own speed, on all of torch's threads."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xxhash

_PIECE_BYTES = 1 << 20
"""A block's hash is that of its pieces' hashes, so it is the same on any number of threads."""
_BYTES_PER_THREAD = 4 << 20
"""Less than this is hashed before a thread has started."""


def hash_blocks(blocks: Sequence[np.ndarray]) -> list[str]:
    """128 bits for each vector of bytes."""
    groups = [np.split(block, range(_PIECE_BYTES, len(block), _PIECE_BYTES)) for block in blocks]
    pieces = list(itertools.chain(*groups))
    digests = [b""] * len(pieces)
    count = min(torch.get_num_threads(), max(1, sum(map(len, blocks)) // _BYTES_PER_THREAD))

    def hash_share(first: int) -> None:
        for number in range(first, len(pieces), count):
            state = xxhash.xxh3_128()
            state.update(pieces[number].data)  # Unlike the one-step functions, it releases the GIL.
            digests[number] = state.digest()

    with ThreadPoolExecutor(count) as threads:
        others = threads.map(hash_share, range(1, count))
        hash_share(0)
        list(others)
    rest = iter(digests)
    return [xxhash.xxh3_128_hexdigest(b"".join(next(rest) for _ in group)) for group in groups]
