"""Index arithmetic simplifies itself. Whatever it becomes must have the plain value."""

import math
import random

import numpy as np
import pytest

from mlirpipe.index_ir import index as ix


def grid_of(axes):
    return dict(zip(axes, np.indices([axis.extent for axis in axes]), strict=True))


def random_index(rng, grid, depth):
    """An index, and its value at each point of the grid as numpy computes it."""
    if not depth:
        axis = rng.choice(list(grid))
        return axis.index, grid[axis]
    (left, a), (right, b) = (random_index(rng, grid, depth - 1) for _ in range(2))
    n, m = rng.choice((1, 2, 3, 4, 6, 8, 12)), rng.randint(-9, 9)
    return rng.choice(
        [
            lambda: (left * n + right, a * n + b),
            lambda: (left - right + m, a - b + m),
            lambda: (left // n, a // n),
            lambda: (left % n, a % n),
            lambda: (left.clamp(m, m + n), a.clip(m, m + n)),
            lambda: (ix.minimum(left, right), np.minimum(a, b)),
        ]
    )()


@pytest.mark.parametrize("seed", range(5))
def test_simplifying_and_substituting_keep_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(400):
        axes = [ix.Axis(rng.choice((1, 2, 3, 4, 6, 7))) for _ in range(3)]
        grid = grid_of(axes)
        index, expected = random_index(rng, grid, rng.randint(1, 4))
        assert (index.evaluate(grid.get) == expected).all(), index
        assert index.bounds[0] <= expected.min() and expected.max() <= index.bounds[1], index
        mirrored = index.substitute({axes[0]: axes[0].index * -1 + (axes[0].extent - 1)})
        assert (mirrored.evaluate(grid.get) == expected[::-1]).all(), index


def test_a_reshape_and_its_inverse_cancel():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
        position = ix.Axis(math.prod(shape)).index
        assert ix.linearize(ix.delinearize(position, shape), shape) == position
