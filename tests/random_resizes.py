"""Draws small programs of views, resizes and pools, and checks them at run-time sizes.

    python tests/random_resizes.py 0 500

That runs the seeds from 0 to 499, and prints each program that differs from eager, raises an
error or meets a compiler fault. A program is Python source, which Dynamo traces as a user's.
"""

import argparse
import gc
import random
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from eager import poisoned
from torch.nn import functional

import mlirpipe
from mlirpipe.compiler import variants

WAYS = ("mlirpipe.compile", "inference", "training")
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
LARGEST = 30_000
_TRIES = 20
EAGER_ERRORS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)


# Each of these returns an expression in `x`, the last result, and `y`, an input of other sizes.
# Both have a batch, channels, and `rank` dimensions more.
def length(rng, dim):
    forms = ["{y}", "{y}", "{x} // 2", "{x} // 3", "2 * {x}", "{x} - 1", "{x} + {y}", "3", "1"]
    return rng.choice(forms).format(x=f"x.shape[{dim}]", y=f"y.shape[{dim}]")


def lengths(rng, rank):
    if rng.random() < 0.4:
        return "y.shape[2:]"
    return f"[{', '.join(length(rng, dim) for dim in range(2, rank + 2))}]"


def resize(rng, rank):
    mode = rng.choice(["nearest", "nearest-exact", "area", LINEAR[rank], LINEAR[rank]])
    mode = "bicubic" if rank == 2 and rng.random() < 0.2 else mode
    options = [f"size={lengths(rng, rank)}", f"mode={mode!r}"]
    if rng.random() < 0.3:
        options[0] = f"scale_factor={rng.choice([2, 2, 3, 0.5, 1.5, 1.2, 0.7])}"
        options += ["recompute_scale_factor=True"] * (rng.random() < 0.2)
    if mode.endswith(("linear", "cubic")):
        options.append(f"align_corners={rng.random() < 0.5}")
        options += ["antialias=True"] * (rank == 2 and rng.random() < 0.15)
    return f"F.interpolate(x, {', '.join(options)})"


def pool(rng, rank):
    kind, taps = rng.choice(["avg", "max"]), rng.randint(1, 3)
    if rng.random() < 0.5:
        return f"F.adaptive_{kind}_pool{rank}d(x, {lengths(rng, rank)})"
    geometry = f"{taps}, {rng.randint(1, 3)}, {rng.randint(0, taps // 2)}"
    other = rng.choice(
        {"avg": ["", ", count_include_pad=False"], "max": ["", ", dilation=2"]}[kind]
    )
    return f"F.{kind}_pool{rank}d(x, {geometry}, ceil_mode={rng.random() < 0.5}{other})"


def view(rng, rank):
    dim = rng.randrange(2, rank + 2)
    other = rng.choice([each for each in range(rank + 2) if each != dim])
    before, offset = ":, " * dim, rng.randint(-2, 2)
    amounts = [rng.randint(0, 2) for _ in range(2 * rank)]
    border = rng.choice(["constant", "reflect", "replicate", "circular"])
    return rng.choice(
        [
            f"x.transpose({dim}, {other})",
            f"x[{before}{rng.randint(0, 2)}::{rng.randint(1, 3)}]",
            f"x[{before}:{length(rng, dim)}]",
            f"x.chunk(2, {dim})[{rng.randint(0, 1)}]",
            f"x.diagonal({offset}, {dim}, {other}).unsqueeze({rng.randint(0, dim)})",
            f"x.diagonal({offset}, {other}, {dim}).unsqueeze(-1)",
            f"x.select({dim}, -1).diag_embed({offset})",
            f"x.flatten({dim - 1}, {dim}).unsqueeze({dim - 1})",
            f"x.reshape(x.transpose({dim}, {other}).shape)",
            f"x.unfold({dim}, {rng.randint(2, 3)}, {rng.randint(1, 2)}).flatten(-2)",
            f"x[{before}:1].expand({'-1, ' * dim}y.shape[{dim}]{', -1' * (rank + 1 - dim)})",
            f"x.repeat_interleave(2, {dim})",
            f"x.flip({dim})",
            f"x.roll({rng.choice(['2', f'x.shape[{dim}] // 2'])}, {dim})",
            f"torch.cat([x, x.narrow({dim}, 1, x.shape[{dim}] // 2)], {dim})",
            f"F.pad(x, {amounts}, {border!r})",
            "F.pad(x, [0, y.shape[-1] - x.shape[-1]])",
        ]
    )


def coordinates(rng, rank):
    bounds = rng.choice(
        ["-{n} / 2, {n} / 2", "0.5, {n}", "0, {n} / 4, 0.25", "{n} / 2, -{n} / 2, -1", "0.0, {n}"]
    )
    return f"x + torch.arange({bounds.format(n='x.shape[-1]')}) / x.shape[-1]"


@dataclass
class Program:
    steps: list
    way: str
    calls: list
    """The inputs of each call."""

    def __str__(self):
        shapes = [[tuple(tensor.shape) for tensor in call] for call in self.calls]
        return f"{self.source()}\nthrough {self.way}, with {shapes}"

    def source(self):
        body = "".join(f"    x = {step}\n" for step in self.steps)
        return f"def function(x, y):\n{body}    return 2 * x"

    def function(self):
        names = {"torch": torch, "F": functional, "__name__": __name__}
        exec(self.source(), names)
        return names["function"]


def random_program(seed):
    """At most one resize or pool, among up to three steps. Eager takes its first two calls."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rank = rng.choice([1, 1, 1, 2, 2, 2, 2, 2, 3])
    top = {1: 70, 2: 24, 3: 12}[rank]
    # Tracers take sizes that are equal in the example to be equal always.
    sides = [rng.sample(range(5, top), 2 * rank) for _ in range(2)]
    if rng.random() < 0.2:  # Tiny sizes break the most guards, and so cost the most compiles.
        sides.append([rng.randint(1, 4) for _ in range(2 * rank)])
    calls = [
        [torch.randn(*lead, *part, generator=generator) for part in (side[:rank], side[rank:])]
        for lead, side in zip([(2, 3), (3, 4), (2, 2)], sides, strict=False)
    ]
    if rng.random() < 0.2:  # With the channels last in memory.
        calls = [[x.movedim(1, -1).contiguous().movedim(-1, 1), y] for x, y in calls]
    draws = [rng.choice([resize, resize, pool, view])]
    draws += rng.choices([view, coordinates], [6, 1], k=rng.choice([0, 1, 1, 2]))
    rng.shuffle(draws)
    program = Program([], rng.choice(WAYS), calls)
    for draw in draws:
        for _ in range(_TRIES):
            program.steps.append(draw(rng, rank))
            if _is_valid(program):
                break
            program.steps.pop()
    return program


def _is_valid(program):
    try:
        results = [program.function()(*call) for call in program.calls[:2]]
    except EAGER_ERRORS:
        return False
    return all(0 < result.numel() <= LARGEST and result.isfinite().all() for result in results)


def _results(function, x, y, trains):
    x = x.detach().requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        result = function(x, y)
    if not trains:
        return [result]
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return [result, *torch.autograd.grad(result, x, weights)]


def check(program):
    """Raises unless each call gives eager's values. Returns the summary of each compile."""
    torch._dynamo.reset()
    variants._summaries.clear()
    function, trains = program.function(), program.way == "training"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mlirpipe could not compile")
        if program.way == "mlirpipe.compile":
            compiled = mlirpipe.compile(function, program.calls[0], dynamic_shapes=True)
        else:
            compiled = torch.compile(function, backend="mlirpipe", dynamic=True, fullgraph=True)
        for call in program.calls:
            try:
                expected = _results(function, *call, trains)
            except EAGER_ERRORS:
                continue
            with poisoned():
                actual = _results(compiled, *call, trains)
            for found, wanted in zip(actual, expected, strict=True):
                slack = 1e-4 * max([1, *wanted.nan_to_num(0, 0, 0).abs().flatten().tolist()])
                torch.testing.assert_close(found, wanted, rtol=0, atol=slack, equal_nan=True)
    return mlirpipe.summaries()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, help="the seed after the last")
    flags = parser.parse_args()
    outcomes = Counter()
    gc.freeze()  # Or each collection would go through all of torch.
    for seed in range(flags.first, flags.end):
        program = random_program(seed)
        try:
            summaries = check(program)
        except Exception:
            outcomes["failed"] += 1
            print(f"{seed}: failed\n{program}\n{traceback.format_exc(-4, chain=False)}", flush=True)
            continue
        reasons = {f"{op.op}: {op.reason}" for summary in summaries for op in summary.fallbacks}
        outcomes["right, with fallbacks" if reasons else "right"] += 1
        print(
            f"{seed}: right, in {len(summaries)} compiles", *sorted(reasons), sep="; ", flush=True
        )
    gc.unfreeze()
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
