"""Runs PyTorch's own `op_db` through mlirpipe, one process for each op.

    python tests/conformance.py --results results.json --page docs/supported-ops.md

Results are added to the JSON file as they arrive, so a run can be resumed, or repeated for the ops
that failed. The exit status is 1 if any op is wrong or crashed, or if fewer ops compile than
the manual said before the run.
"""

import argparse
import json
import multiprocessing
import random
import re
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import torch
from eager import poisoned
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import mlirpipe
from mlirpipe.runtime.program.binding import sizes_for

DTYPES = ("float32", "int32", "uint8", "bool", "bfloat16")
# From best to worst. An op gets the worst outcome of its samples.
OUTCOMES = ("no kernel", "compiled", "fell back", "not captured", "crashed", "wrong")
NATIVE = ("no kernel", "compiled")
"""The outcomes in which nothing falls back."""
FAILURES = ("crashed", "wrong")
PARTLY = "with some arguments only: "
"""Starts the cause of a fallback, if another sample of the op was compiled."""
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-7}
SECONDS_PER_OP = 600
# Once resized, their offsets are not valid, and eager reads memory that is not its own.
TAKE_OFFSETS = ("nn.functional.embedding_bag", "_segment_reduce")
OPS = {op.full_name: op for op in op_db}
MANUAL = Path(__file__).parents[1] / "docs" / "supported-ops.md"
PAGE = """# Supported ops

Any op runs: what mlirpipe does not compile falls back to PyTorch, and `compiled.summary` says why.
This page counts the {count} ops of PyTorch {version}'s own test database, `op_db`, on the CPU. Each
ran on up to {samples} of its samples, drawn at random, and is counted under its worst outcome. An op is
left out of a dtype that eager does not support.

{table}

| Outcome | Meaning |
|---|---|
| no kernel | a view, or a constant that is computed while compiling; nothing falls back |
| compiled | generated kernels do all the work |
| fell back | PyTorch runs some or all of it, for at least one sample |
| not captured | `mlirpipe.compile` raises an error, as the op branches on data or takes sparse tensors |
| crashed | an exception, a compiler fault, or a process that died or hung |
| wrong | an integer differs from eager's, or a float is further from the float64 result than twice eager's error plus a tolerance: relatively 1e-4 in float32 and 1.6e-2 in bfloat16 |

To make this page again:

```sh
python tests/conformance.py --results results.json --samples {samples} --page docs/supported-ops.md
```

{lists}
"""  # noqa: E501


def pick_samples(op, dtype, count, seed):
    torch.manual_seed(seed)
    samples = list(op.sample_inputs("cpu", dtype))
    return random.Random(seed).sample(samples, min(count, len(samples)))


def as_function(op, sample):
    """The sample as a function of its tensors, and those tensors."""
    leaves, structure = pytree.tree_flatten(
        ((sample.input, *sample.args), sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )

    def function(*tensors):
        supply = iter(tensors)
        filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return op.op(*args, **kwargs)

    return function, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def call(function, tensors):
    """Random ops repeat, because `op_db` seeds them with 42 too."""
    torch.manual_seed(42)
    return pytree.tree_leaves(function(*tensors))


def copies(tensors):
    """Some ops write to their inputs, and some read the storage around them."""

    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.clone()
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)

    return [copy(tensor) for tensor in tensors]


def check(actual, expected, exact):
    """Integers must be equal. A float may also differ by as much as eager itself is off."""
    if not isinstance(expected, torch.Tensor | float | complex):
        assert actual == expected
        return
    if not (torch.is_tensor(expected) and expected.is_floating_point()) or expected.is_sparse:
        torch.testing.assert_close(actual, expected, equal_nan=True)
        return
    relative = TOLERANCES.get(expected.dtype, 1e-4)
    try:
        torch.testing.assert_close(
            actual, expected, rtol=relative, atol=relative / 10, equal_nan=True
        )
    except AssertionError:
        truth = exact()
        if truth is None or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            raise
        eager_error = (expected - truth).nan_to_num(0, 0, 0).abs().max().item()
        bounds = {"rtol": relative, "atol": relative / 10 + 2 * eager_error}
        torch.testing.assert_close(actual.double(), truth.double(), equal_nan=True, **bounds)


def resized(tensors, old, new):
    """With every dimension of size `old` cut, or repeated, to the size `new`."""

    def resize(tensor):
        for dim in (dim for dim, size in enumerate(tensor.shape) if size == old):
            tensor = tensor.index_select(dim, torch.arange(new) % old)
        return tensor

    return [resize(tensor) if tensor.layout == torch.strided else tensor for tensor in tensors]


def run_sample(op, sample, options):
    function, tensors = as_function(op, sample)
    try:
        call(function, copies(tensors))
    except Exception:
        return None
    try:
        compiled = mlirpipe.compile(function, copies(tensors), **options)
    except mlirpipe.Error as error:
        return "not captured", str(error)
    outcome = compare(op, function, compiled, tensors)
    sizes = sorted({size for tensor in tensors for size in tensor.shape if size > 1})
    may_resize = options.get("dynamic_shapes") and op.name not in TAKE_OFFSETS
    for old, new in zip(sizes * 2, (19, 1), strict=False) if may_resize else ():
        other = resized(tensors, old, new)
        # Only the one program is on trial, not another compile for these sizes.
        if outcome[0] not in FAILURES and sizes_for(compiled._first.program, other) is not None:
            found = compare(op, function, compiled, other)
            if found and found[0] in FAILURES:
                return found[0], f"with size {old} made {new}: {found[1]}"
    return outcome


def compare(op, function, compiled, tensors):
    try:
        expected = call(function, copies(tensors))
    except Exception:
        return None
    with poisoned():
        actual = call(compiled, copies(tensors))
    summary = compiled.summary
    reasons = [record.reason for record in summary.fallbacks]
    if faults := [reason for reason in reasons if reason.startswith("compiler fault")]:
        return "crashed", faults[0]

    def exact(position):
        try:
            wide = [t.double() if t.is_floating_point() else t for t in copies(tensors)]
            return call(function, wide)[position]
        except Exception:
            return None

    for position, pair in enumerate(zip(actual, expected, strict=True)):
        try:
            if op.has_nondeterministic_output:
                assert (pair[0].shape, pair[0].dtype) == (pair[1].shape, pair[1].dtype)
            else:
                check(*pair, lambda position=position: exact(position))
        except AssertionError as error:
            return "wrong", f"output {position}: {error}"
    if reasons:
        return "fell back", reasons[0]
    return "compiled" if summary.num_delegated_subgraphs else "no kernel", ""


def run_op(name, dtype, samples, seed, options):
    """The op's outcome and its cause, or None if eager runs none of its samples."""
    op, outcomes = OPS[name], []
    for sample in pick_samples(op, dtype, samples, seed):
        try:
            outcome = run_sample(op, sample, options)
        except Exception as error:
            outcome = "crashed", f"{type(error).__name__}: {error}"
        if outcome is not None and outcome[0] in FAILURES:
            return outcome[0], f"{outcome[1]}\n{sample.summary()}"
        outcomes += [outcome] if outcome else []
    worst = max(outcomes, key=lambda outcome: OUTCOMES.index(outcome[0]), default=None)
    if worst and worst[0] == "fell back" and any(each[0] == "compiled" for each in outcomes):
        return worst[0], PARTLY + worst[1]
    return worst


def run_isolated(name, dtypes, samples=3, seed=0, **options):
    """Yields each dtype's outcome from a forked process, which may abort or hang."""
    dtypes = [d for d in dtypes if OPS[name].supports_dtype(getattr(torch, d), "cpu")]

    def work(pipe):
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        for dtype in dtypes:
            pipe.send(run_op(name, getattr(torch, dtype), samples, seed, options))

    while dtypes:
        reader, writer = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=work, args=(writer,))
        process.start()
        writer.close()
        try:
            while dtypes:
                dtype = dtypes.pop(0)
                if not reader.poll(SECONDS_PER_OP):
                    raise TimeoutError
                if outcome := reader.recv():
                    yield dtype, outcome
        except (EOFError, TimeoutError):
            process.join(1)
            yield dtype, ("crashed", f"the process hung or died (exit code {process.exitcode})")
        finally:
            process.kill()
            process.join()


def warm_up(**options):
    """Imports and caches are then inherited by each fork."""
    torch.set_num_threads(1)
    inputs = (torch.randn(3, 3),)
    with poisoned():
        mlirpipe.compile(lambda x: (x @ x.add_(1)).softmax(0), inputs, **options)(*inputs)


def tally(results, dtype):
    return Counter(by_dtype[dtype][0] for by_dtype in results.values() if dtype in by_dtype)


def page(results, samples):
    """The manual's page of supported ops."""
    rows = [
        f"| {dtype} | " + " | ".join(str(tally(results, dtype)[item]) for item in OUTCOMES) + " |"
        for dtype in DTYPES
    ]
    headings = {outcome: f"{outcome.capitalize()} in float32" for outcome in OUTCOMES}
    partly = "Compiled in float32, but for some arguments"
    groups = {heading: [] for heading in headings.values()} | {partly: []}
    for name, by_dtype in sorted(results.items()):
        if "float32" in by_dtype:
            outcome, cause = by_dtype["float32"]
            heading = partly if cause.startswith(PARTLY) else headings[outcome]
            groups[heading].append(f"`{name.replace('nn.functional.', 'F.')}`")
    lists = [
        f"## {heading}\n\n" + textwrap.fill(", ".join(names), 100)
        for heading, names in groups.items()
        if names
    ]
    return PAGE.format(
        version=torch.__version__.split("+")[0],
        count=len(OPS),
        samples=samples,
        table="\n".join([f"| dtype | {' | '.join(OUTCOMES)} |", "|---" * 7 + "|", *rows]),
        lists="\n\n".join(lists),
    )


def promised_ops(text):
    """The ops that a page lists as needing no fallback in float32."""
    sections = dict(re.findall(r"^## (.*)\n\n((?:.+\n)+)", text, re.MULTILINE))
    listed = "".join(sections[f"{outcome.capitalize()} in float32"] for outcome in NATIVE)
    return {re.sub(r"^F\.", "nn.functional.", name) for name in re.findall("`(.*?)`", listed)}


def promised_count(text, dtype):
    """How many ops need no fallback, by a page's table."""
    (row,) = re.findall(rf"^\| {dtype} \| (\d+) \| (\d+) \|", text, re.MULTILINE)
    return sum(map(int, row))


def shortfalls(results, text):
    """What a page promises and `results` do not keep. Counts are compared once all ops have run."""
    found = [
        f"{name} in float32: {': '.join(outcome)}"
        for name in sorted(promised_ops(text))
        if (outcome := results.get(name, {}).get("float32")) and outcome[0] not in NATIVE
    ]
    for dtype in DTYPES if results.keys() >= OPS.keys() else ():
        counts, promised = tally(results, dtype), promised_count(text, dtype)
        if counts and (count := sum(counts[outcome] for outcome in NATIVE)) < promised:
            found.append(f"{count} ops need no fallback in {dtype}, not {promised}")
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ops", nargs="*", help="by default, all that have no result yet")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=3, help="for each op and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--again", nargs="+", default=(), choices=OUTCOMES, help="outcomes to rerun"
    )
    parser.add_argument("--target", default="cpu", help="a GPU target runs in the emulator")
    parser.add_argument("--dynamic", action="store_true", help="also run at other sizes")
    parser.add_argument("--page", type=Path, help="write the page of supported ops here")
    flags = parser.parse_args()

    options = {"target": flags.target, "emulate": flags.target != "cpu"}
    options["dynamic_shapes"] = flags.dynamic or None
    results = json.loads(flags.results.read_text()) if flags.results.exists() else {}
    warm_up(**options)
    for name in flags.ops or OPS:
        known = results.setdefault(name, {})
        dtypes = [
            d for d in flags.dtypes if flags.ops or d not in known or known[d][0] in flags.again
        ]
        for dtype, outcome in run_isolated(name, dtypes, flags.samples, flags.seed, **options):
            known[dtype] = outcome
            flags.results.write_text(json.dumps(results, indent=1))
            if outcome[0] in FAILURES or flags.ops:
                print(f"{name} in {dtype}: {outcome[0]}: {outcome[1]}\n", flush=True)

    # The manual is of the CPU, at fixed sizes, on these samples.
    is_as_in_manual = (flags.target, flags.dynamic, flags.samples, flags.seed) == (
        "cpu",
        False,
        3,
        0,
    )
    missing = shortfalls(results, MANUAL.read_text()) if is_as_in_manual else []
    for line in missing:
        print(f"less than the manual says: {line}")
    if flags.page:
        flags.page.write_text(page(results, flags.samples))
    tallies = {dtype: tally(results, dtype) for dtype in flags.dtypes}
    for dtype, counts in tallies.items():
        print(f"{dtype}: " + ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    has_failed = any(counts[failure] for counts in tallies.values() for failure in FAILURES)
    return has_failed or bool(missing)


if __name__ == "__main__":
    sys.exit(main())
