"""Composes small random graphs, to try how ops fuse with each other.

Inputs are small whole numbers, so most values are exact and full of ties. An op that jumps, such
as a comparison, is applied only to exact values, where rounding cannot tip it the other way.
"""

import random
from dataclasses import dataclass

import torch
from torch.nn import functional

SIZES = (1, 2, 3, 4, 5, 8, 17, 33)
LARGEST = 6000


def _dim(rng, x):
    return rng.randrange(x.dim())


def _whole(rng, *shape):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    return torch.randint(-3, 4, shape, generator=generator).float()


# Each of these draws the parameters for one op on `x`, and returns it as a function of x and y.
def permute(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda x, _: x.permute(order)


def reshape(rng, x):
    first = rng.choice([size for size in range(1, 35) if x.numel() % size == 0])
    shape = rng.choice([(first, -1), (-1, first), (1, first, -1), (-1, 1, first, 1)])
    return lambda x, _: x.reshape(shape)


def cut(rng, x):
    dim = _dim(rng, x)
    part = (slice(None),) * dim + (slice(rng.randrange(x.shape[dim]), None, rng.randint(1, 3)),)
    return lambda x, _: x[part]


def pad(rng, x):
    amounts = [rng.randint(0, 2) for _ in range(2 * rng.randint(1, x.dim()))]
    value = rng.randint(-1, 1)
    return lambda x, _: functional.pad(x, amounts, value=value)


def rearrange(rng, x):
    dim = _dim(rng, x)
    return rng.choice(
        [
            lambda x, _: x.flip(dim),
            lambda x, _: x.roll(2, dim),
            lambda x, _: x.repeat_interleave(2, dim),
            lambda x, _: torch.cat([x, -x], dim),
            lambda x, y: torch.cat([x, y], dim),
            lambda x, _: x.tril(),
        ]
    )


def combine(rng, x):
    return rng.choice(
        [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x.relu() + y.sum()]
    )


def reduce(rng, x):
    name, dim, keep = rng.choice(["sum", "amax", "amin"]), _dim(rng, x), rng.random() < 0.5
    return rng.choice([lambda x, _: getattr(x, name)(dim, keep), lambda x, _: x.cumsum(dim)])


def product(rng, x):
    weight = _whole(rng, rng.choice(SIZES), x.shape[-1])
    return rng.choice([lambda x, _: functional.linear(x, weight), lambda x, y: x @ y.mT])


def window(rng, x):
    channels, taps = x.shape[-3], rng.randint(1, 3)
    groups = rng.choice([1, channels])
    weight = _whole(rng, groups * rng.choice([1, 2, 9]), channels // groups, taps, taps)
    geometry = {"stride": rng.randint(1, 2), "padding": rng.randint(0, taps // 2)}
    return rng.choice(
        [
            lambda x, _: functional.conv2d(x, weight, groups=groups, **geometry),
            lambda x, _: functional.max_pool2d(x, taps, **geometry),
        ]
    )


def decide(rng, x):
    dim = _dim(rng, x)
    return rng.choice(
        [
            lambda x, y: torch.where(x > y, x, 2 - y),
            lambda x, _: x.argmax(dim, keepdim=True).float(),
            lambda x, _: x.gather(dim, x.long() % x.shape[dim]),
            lambda x, _: x.scatter_add(dim, x.long() % x.shape[dim], x),
            lambda x, _: (x.int() // 3).to(torch.uint8).float(),
        ]
    )


def smooth(rng, x):
    dim = _dim(rng, x)
    return rng.choice(
        [
            lambda x, _: x.tanh(),
            lambda x, _: functional.gelu(x),
            lambda x, _: x.mean(dim, keepdim=True) - x,
            lambda x, _: x.clamp(-9, 9).softmax(dim),
            lambda x, _: functional.layer_norm(x, x.shape[-1:], eps=1.0),
            lambda x, y: functional.scaled_dot_product_attention(
                x.tanh(), y.tanh(), y, is_causal=True
            ),
        ]
    )


DRAWS = (
    permute,
    reshape,
    cut,
    pad,
    rearrange,
    combine,
    combine,
    reduce,
    product,
    window,
    decide,
    smooth,
)


@dataclass
class RandomGraph:
    inputs: list
    steps: list
    """Each is a function, and the positions of its two operands among the values so far."""
    returned: list

    def __call__(self, *inputs):
        values = list(inputs)
        for function, first, second in self.steps:
            values.append(function(values[first], values[second]))
        return [values[position] for position in self.returned]


def random_graph(seed, length=8):
    rng = random.Random(seed)
    shape = [rng.choice(SIZES[:6]) for _ in range(rng.randint(1, 3))] + [rng.choice(SIZES)]
    inputs = [_whole(rng, *shape), _whole(rng, *(rng.choice([1, size]) for size in shape))]
    return _graph_for(rng, [inputs], length)


def random_dynamic_graph(seed, length=6):
    """Also returns inputs of other sizes, which the graph may not take if one is 0 or 1."""
    rng = random.Random(seed)
    shape = [rng.choice([2, 4, 8, "n", "m"]) for _ in range(rng.randint(2, 4))]
    shape[rng.randrange(len(shape))] = "n"
    shapes = shape, [rng.choice([1, size, size]) for size in shape]
    sizes = [(7, 5), (3, 11), (rng.choice([13, 17, 19]), 6), (2, 2), (1, 3), (5, 1), (0, 3), (1, 1)]
    calls = [
        [_whole(rng, *({"n": n, "m": m}.get(size, size) for size in each)) for each in shapes]
        for n, m in sizes
    ]
    return _graph_for(rng, calls[:3], length, 20 * LARGEST), calls[1:]


def _graph_for(rng, calls, length, largest=LARGEST):
    """A graph that takes each of `calls`. The first is its example."""
    inputs, others = calls[0], [list(call) for call in calls[1:]]
    values, exact, steps = list(inputs), [True, True], []
    while len(steps) < length:
        first = max(rng.choices(range(len(values)), k=3))
        second, draw = rng.randrange(len(values)), rng.choice(DRAWS)
        operands_exact = exact[first] and exact[second]
        if draw is decide and not operands_exact:
            continue
        try:
            function = draw(rng, values[first])
            results = [function(each[first], each[second]) for each in (values, *others)]
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(0 < value.numel() <= largest and value.abs().max() < 1000 for value in results):
            steps.append((function, first, second))
            for each, value in zip((values, *others), results, strict=True):
                each.append(value)
            exact.append(operands_exact and draw is not smooth)
    read = {first for _, first, _ in steps}
    unread = [position for position in range(2, len(values)) if position not in read]
    return RandomGraph(inputs, steps, [*unread, rng.randrange(len(values))])
