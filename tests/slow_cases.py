"""Keeps `make test` short, by leaving some cases of a test to `make test-all`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_after(count, cases):
    """The first `count` of `cases`, which each have one value, and then the rest as slow ones."""
    return [case if number < count else slow(case) for number, case in enumerate(cases)]
