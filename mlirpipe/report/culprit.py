"""Finds the first place at which a compiled model goes wrong.

Each kernel is compared with its own linalg, as torch evaluates it on the same operands: that finds
a faulty schedule or lowering. Each module is compared with eager: that finds a fault in an earlier
stage, which the linalg already has.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mlirpipe.compiler.variants import Variant
from mlirpipe.compiler.weights import make
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.report.agreement import default_tolerance, describe_error, without_tf32, worst_error
from mlirpipe.report.events import observed
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.plan import Plan
from mlirpipe.runtime.torch.stepping import ReadyStep, Stepper

Tensors = Sequence[torch.Tensor]
_POISON = 0xFF
"""The byte that fills a kernel's outputs before it runs. As a float of any width it is NaN."""
_MOST_TIES = 0.01
"""The share of codes that may be on a tie. Floats rounded to 16 bits first have the most."""


@dataclass(frozen=True)
class Comparison:
    scope: str
    subject: str
    """What was compared with what."""
    source: str | None
    error: float
    tolerance: float

    @property
    def differs(self) -> bool:
        return not self.error <= self.tolerance

    def __str__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        scope = self.scope or "the model itself"
        return f"{scope}{place}: {self.subject} ({describe_error(self.error)})"


def compare_kernels(
    variant: Variant, arguments: Arguments, tolerance: float | None
) -> list[Comparison]:
    """One comparison for each call of a kernel, in order."""
    modules = {id(module.plan): module for module in variant.modules}
    found: list[Comparison] = []

    def checking(plan: Plan) -> Any:
        def run(inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
            stepper = Stepper(plan, variant.target.executor, outputs[0].device)
            for position, ready in enumerate(stepper.steps(inputs, outputs, sizes)):
                if compared := _compare_step(modules[id(plan)], position, ready, tolerance):
                    found.append(compared)

        return SimpleNamespace(run=run)

    observed(variant.program, checking).run(arguments.tensors)
    return found


def _compare_step(
    module: Any, position: int, ready: ReadyStep, tolerance: float | None
) -> Comparison | None:
    step = module.plan.steps[position]  # What runs may be one of its alternatives.
    use = next(kernel._use for kernel in module.kernels if kernel.name == step.kernel)
    if attrs.HAND_WRITTEN in use.source.text:  # It has no linalg to be compared with.
        ready.run()
        return None
    graph = use.source.graph()
    operands = []
    for number, (argument, memory) in enumerate(zip(graph.arguments, ready.reads, strict=False)):
        if (position, number) in module.unread:  # The kernel reads a packed form of this weight.
            memory = make(module.unread[position, number])
        elif not memory.nbytes:
            memory = torch.zeros(argument.nbytes, dtype=torch.uint8)
        operands.append(_elements(memory, argument))
    expected = evaluate(graph, operands)
    for memory in ready.writes:
        _bytes(memory).fill_(_POISON)
    ready.run()
    actual = list(map(_elements, ready.writes, graph.results))

    scope = next(iter(step.scopes), "")
    origin = next((o for o in use.origins if o.scope == scope and o.file), None)
    fused = f", fused with {', '.join(s or 'the model itself' for s in step.scopes[1:])},"
    return Comparison(
        scope,
        f"kernel {step.kernel}{fused * (len(step.scopes) > 1)} against its own linalg",
        origin and f"{origin.file}:{origin.line}",
        worst_error(list(map(_with_ties_as_expected, actual, expected)), expected),
        tolerance or default_tolerance(tensor.dtype for tensor in (*operands, *expected)),
    )


def _with_ties_as_expected(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """A float that lies between two quantised codes may round to either, but few lie there."""
    if actual.dtype != torch.int8:
        return actual
    gaps = (actual - expected).abs()
    is_rare = gaps.count_nonzero() <= 1 + _MOST_TIES * gaps.numel()
    return torch.where(gaps == 1, expected, actual) if is_rare else actual


def _bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.detach().as_strided([dense.numel()], [1]).view(torch.uint8)


def _elements(memory: torch.Tensor, tensor: Any) -> torch.Tensor:
    return _bytes(memory).cpu()[: tensor.nbytes].view(DTYPES[tensor.dtype]).view(tensor.shape)


def compare_modules(
    tapped: "Tapped",
    fresh_inputs: Callable[[], tuple[Any, Any]],
    compile_model: Callable[..., Any],
    tolerance: float,
) -> list[Comparison]:
    """One comparison for the inputs and one for the outputs of each call of a module, in order."""
    compiled = compile_model(tapped, *fresh_inputs())
    results = []
    for model in (compiled, tapped):
        args, kwargs = fresh_inputs()
        torch.manual_seed(0)
        with torch.no_grad(), without_tf32():
            results.append(model(*args, **kwargs))
    actual, eager = results
    return [
        Comparison(scope, subject, None, worst_error(actual[scope, subject], expected), tolerance)
        for (scope, subject), expected in eager.items()
        if (scope, subject) in actual
    ]


class Tapped(torch.nn.Module):
    """Returns what goes into and comes out of each module of a model."""

    def __init__(self, model: Callable[..., Any], root: torch.nn.Module | None) -> None:
        super().__init__()
        self.root = root or torch.nn.Module()
        self.call = lambda *args, **kwargs: model(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> dict[tuple[str, str], list[torch.Tensor]]:
        """The tensors, by the scope that produced them and a description of which they are."""
        values: dict[tuple[str, str], list[torch.Tensor]] = {}
        calls: Counter[str] = Counter()
        running = [""]

        def keep(subject: str, value: Any) -> None:
            tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
            # A later op may overwrite them in place.
            values[running[-1], subject] = [tensor.clone() for tensor in tensors]

        def enter(name: str, inputs: Any) -> None:
            scope = f"{name}@{calls[name]}" if calls[name] else name
            calls[name] += 1
            keep(f"what it passes to {scope} against eager", inputs)
            running.append(scope)

        def leave(_module: Any, _inputs: Any, output: Any) -> None:
            keep("its output against eager", output)
            running.pop()

        with ExitStack() as hooks:
            for name, module in list(self.root.named_modules())[1:]:
                before = module.register_forward_pre_hook(
                    lambda _, *inputs, name=name: enter(name, inputs), with_kwargs=True
                )
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(leave))
            keep("its output against eager", self.call(*args, **kwargs))
        return values
