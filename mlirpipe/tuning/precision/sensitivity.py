"""Measures how much rounding each layer's operands would disturb a model's outputs.

Rounding adds independent noise to each element of an operand. To first order, the outputs' squared
error is then the sum of each element's variance times its squared gradient. The gradients of one
random projection of the outputs estimate that, for every layer and every kind at once.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate
from torch.nn import functional

from mlirpipe.import_.graph.graph import Graph, at_example, origin, weight
from mlirpipe.passes.quantizing.layers import FEWEST_CHANNELS
from mlirpipe.precisions import BF16, BLOCK, INT4, INT8, KINDS
from mlirpipe.scopes import module_of

Noise = dict[str, dict[str, float]]
"""By module and by kind, the square of the relative L2 error that it adds to the outputs."""

_BF16_VARIANCE = 2.7e-6
"""Of rounding to 8 significant bits, as a share of the number's square."""
_BYTE_STEPS, _NIBBLE_STEPS = 127, 8
"""From zero to the largest number that shares a scale."""
_PIECE = 1 << 17
"""The elements of an operand that are taken at a time, so that temporaries stay in the cache."""
_SUMMED_DIMS: dict[str, Sequence[int | None]] = {
    **dict.fromkeys(("linear", "embedding"), (-1, -1)),
    **dict.fromkeys(("mm", "bmm", "matmul"), (-1, -2)),
    **dict.fromkeys(("addmm", "baddbmm"), (None, -1, -2)),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), (1, 1)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), (1, 0)),
    "scaled_dot_product_attention": (-1, -1, -2),
}
"""By op, the dim of each operand along which blocks run."""


def measure_noise(graph: Graph, calls: Sequence[Sequence[torch.Tensor]]) -> Noise:
    """The mean over `calls`, which PyTorch runs. It raises if an op has no gradient."""
    noise: Noise = defaultdict(lambda: dict.fromkeys(KINDS, 0.0))
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
        for inputs in calls:
            # Every operand is made to depend on this, so that no weight's gradient is kept.
            anchor = torch.zeros((), requires_grad=True)
            projection = anchor
            for output in _run(graph, inputs, anchor, noise):
                direction = torch.randn(output.shape, generator=generator).to(output.device)
                finite = output.float().nan_to_num(0, 0, 0)
                if size := finite.detach().norm() * len(calls) ** 0.5:
                    projection = projection + (finite * direction).sum() / size
            projection.backward()
    return dict(noise)


def _run(
    graph: Graph, inputs: Sequence[torch.Tensor], anchor: torch.Tensor, noise: Noise
) -> list[torch.Tensor]:
    """The outputs that are floats. For an index or a class, the floats that it comes from."""
    values = {node: x.detach().clone() for node, x in zip(graph.inputs, inputs, strict=True)}
    constants = set()
    for node in graph.nodes.nodes:
        if item := weight(node):
            values[node] = item.tensor.detach().clone() if item.is_state else item.tensor.detach()
            constants.add(node)
        elif node.op == "call_function":
            args, kwargs = map_aggregate(
                (node.args, node.kwargs),
                lambda arg, node=node: (
                    values[arg] if isinstance(arg, fx.Node) else at_example(arg, node)
                ),
            )
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if constants.issuperset(node.all_input_nodes):
                constants.add(node)
            elif name in _SUMMED_DIMS:
                are_weights = [isinstance(arg, fx.Node) and arg in constants for arg in node.args]
                own = noise[module_of(origin(node).scope or "")]
                args = _tapped(name, list(args), are_weights, anchor, own)
            values[node] = args[0] if name == "detach" else node.target(*args, **kwargs)
    found, waiting = {}, graph.output_nodes
    for node in waiting:
        if torch.is_tensor(value := values[node]) and value.is_floating_point():
            found[node] = value
        else:
            waiting += [source for source in node.all_input_nodes if source not in waiting]
    return list(found.values())


def _tapped(
    name: str, args: list[Any], are_weights: list[bool], anchor: torch.Tensor, own: dict[str, float]
) -> list[Any]:
    """`args`, whose gradients will add their noise to `own`."""
    dims = {n: dim for n, dim in enumerate(_SUMMED_DIMS[name]) if dim is not None}
    dims = {n: dim for n, dim in dims.items() if args[n].is_floating_point() and args[n].dim() > 1}
    has_window = name.startswith("conv") and args[1][0, 0].numel() > 1
    is_thin = has_window and args[1].shape[dims[1]] < FEWEST_CHANNELS
    suits_integers = any(are_weights[n] for n in dims) and not is_thin

    def note(value: torch.Tensor, gradient: torch.Tensor, dim: int, is_weight: bool) -> None:
        value, gradient = (x.float().movedim(dim, -1) for x in (value, gradient))
        # A filter has one scale for all its taps, and coarsely an image has one too.
        shared = value.dim() - 1 if has_window else 1
        pieces = 1 + value.numel() // _PIECE
        pairs = list(zip(value.chunk(pieces), gradient.chunk(pieces), strict=True))
        known = functools.cache(lambda form: sum(_noise(*pair, form, shared) for pair in pairs))
        for label, kind in KINDS.items():
            form = kind.weights if is_weight else kind.inputs
            form = form if suits_integers else kind.inputs and BF16
            own[label] += known(form) if form else 0.0

    for n, dim in dims.items():
        args[n] = _Tap.apply(
            args[n], anchor, functools.partial(note, dim=dim, is_weight=are_weights[n])
        )
    return args


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, value: torch.Tensor, _anchor: torch.Tensor, note: Any
    ) -> torch.Tensor:
        context.value, context.note = value.detach(), note
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        context.note(context.value, gradient)
        return gradient, None, None


def _noise(value: torch.Tensor, gradient: torch.Tensor, form: str, shared: int) -> float:
    """Channels are last. Without blocks, the last `shared` dims have one scale."""
    if form == BF16:
        return _BF16_VARIANCE * _squared_norm(gradient * value)
    if form in (INT8, INT4):
        padded = (functional.pad(x, (0, -x.shape[-1] % BLOCK)) for x in (value, gradient))
        value, gradient = (x.unflatten(-1, (-1, BLOCK)) for x in padded)
        shared = 1
    sizes = value.abs()
    step = sizes.amax(list(range(-shared, 0)), keepdim=True)
    step /= _NIBBLE_STEPS if form == INT4 else _BYTE_STEPS
    # Noise is uniform within a step, but a number that rounds to zero errs only by its size.
    return _squared_norm(torch.minimum(sizes, step / 12**0.5, out=sizes).mul_(gradient))


def _squared_norm(terms: torch.Tensor) -> float:
    return float(terms.nan_to_num_(0, 0, 0).square_().sum())
