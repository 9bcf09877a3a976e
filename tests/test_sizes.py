"""Symbolic sizes agree with the numbers that they stand for, and prove only what is true."""

import itertools
import operator
import pickle
import random

import pytest

from mlirpipe import sizes
from mlirpipe.errors import InputError

A, B = sizes.symbol(0), sizes.symbol(1)
POINTS = list(itertools.product((1, 2, 3, 7, 24), repeat=2))


def draw(rng, depth):
    """A size, and its values at POINTS by plain arithmetic."""
    if depth == 0:
        number = rng.randint(1, 6)
        leaves = [(A, [a for a, _ in POINTS]), (B, [b for _, b in POINTS])]
        return rng.choice([*leaves, (number, [number] * len(POINTS))])
    (left, xs), (right, ys) = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    ops = [operator.add, operator.sub, operator.mul, sizes.largest, sizes.smallest]
    op = rng.choice(ops + [operator.floordiv, operator.mod] * 2 * (right > 0))
    return op(left, right), list(map(op, xs, ys))


def test_random_sizes():
    rng = random.Random(0)
    for _ in range(400):
        (size, values), (other, others) = draw(rng, 3), draw(rng, 2)
        assert [sizes.value_of(size, point) for point in POINTS] == values
        assert [sizes.evaluator([size])(point)[0] for point in POINTS[:3]] == values[:3]
        assert sizes.value_of(pickle.loads(pickle.dumps(size)), POINTS[-2]) == values[-2]
        for compare in (operator.le, operator.lt, operator.ge):
            assert not compare(size, other) or all(map(compare, values, others))


def test_what_shapes_need_is_proved():
    assert A * B * 768 // (64 * B) == 12 * A and (A * B - 1) // B == A - 1
    assert (A + 1) * (B + 2) // (B + 2) == A + 1
    half = (A - 1) // 2 + 1
    assert 1 <= half <= A and 2 * (half - 1) <= A - 1
    assert (half - 1) // 2 + 1 == (A + 3) // 4
    assert not A > 1 and not A <= 1 and not A <= B


@pytest.mark.parametrize("text", ["__import__('os')", "s0 +", "1.5", "s0 // 0"])
def test_other_text_is_refused(text):
    with pytest.raises(InputError, match="is not a size"):
        sizes.parse(text)
