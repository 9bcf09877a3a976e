"""Keeps quantised and 16-bit tensors narrow in memory, by widening them where they are read."""

from mlirpipe.index_ir import integers, quantized, scalar
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.expr import CHECK, Apply, Constant, Expr, Load, Reduce, find, nodes
from mlirpipe.index_ir.integers import with_number
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor
from mlirpipe.passes.forming.integer_products import IntegerProducts
from mlirpipe.sizes import typical

_NARROW = ("i8", "f16", "bf16")
_LARGEST_ELEMENT = 64
"""The most nodes in a widened tensor's expression, since every reader computes it again."""


def keep_narrow(graph: Graph) -> None:
    """Move widening into readers. It must come before fusion merges quantising and dequantising."""
    tensors = graph.computed()
    if not any(
        t.dtype in _NARROW or getattr(t, "bounds", None) for t in (*graph.arguments, *tensors)
    ):
        return
    widened = _Widened()
    products = IntegerProducts(widened.expand, graph.is_exact)
    for tensor in tensors:
        if any(operand.bounds for operand in tensor.operands):
            tensor.body = scalar.rewrite(tensor.body, {}, _with_known_bounds)
        contraction = contraction_of(tensor)
        if contraction and (sums := products.rewritten(contraction, tensor.origins)):
            tensor.body = scalar.replace(tensor.body, {contraction.reduction: sums})
        elif contraction and widened.is_given(weight := contraction.rhs.element):
            tensor.body = scalar.replace(tensor.body, {weight: widened.expand(weight)})
        tensor.body = widened.expand(tensor.body, only_constants=True)
        widened.consider(tensor)
        if tensor.is_constant and tensor.dtype == "i8" and not _reads_bytes(tensor.body):
            tensor.bounds = integers.bounds(tensor.body)  # A kernel will not see how it was made.


def _reads_bytes(expr: Expr) -> bool:
    return any(load.dtype == "i8" for load in find(expr, Load))


def _with_known_bounds(node: Expr) -> Expr | None:
    """Spells out what `mlirpipe.bounds` says, so that kernels know it from their own ops."""
    if not isinstance(node, Load) or node.tensor.bounds is None:
        return None
    low, high = node.tensor.bounds
    if low == high:
        return Constant(low, node.dtype)
    if node.dtype != "i8":
        return None
    if integers.lies_within((low, high), (-8, 7)):
        return with_number("shrsi", with_number("shli", node, 4), 4)
    return with_number("andi", node, 15) if integers.lies_within((low, high), (0, 15)) else None


class _Widened:
    """The tensors that take no less memory than the narrow ones that they are computed from."""

    def __init__(self) -> None:
        self._elements: dict[Tensor, Computed] = {}
        """The definition of each widened tensor, in terms of tensors that are not widened."""
        self._larger: set[Tensor] = set()

    def consider(self, tensor: Computed) -> None:
        element = self.expand(tensor.body)
        if _reads_bytes(element):
            element = scalar.rewrite(element, {}, integers.decided)
        parts, main = nodes([element]), quantized.largest_load(element)
        if main is None and len(parts) == 1 and tensor.is_constant:
            self._elements[tensor] = tensor  # Such as zero points that are all 0.
            self._larger.add(tensor)
        if main is None or main.dtype not in _NARROW or len(parts) > _LARGEST_ELEMENT:
            return
        if any(isinstance(n, Reduce) or (isinstance(n, Apply) and n.name == CHECK) for n in parts):
            return
        sources = {load.tensor for load in find(element, Load)}
        growth = typical(tensor.nbytes) - sum(typical(source.nbytes) for source in sources)
        is_padded = not tensor.is_constant and any(p.dtype == "i1" for p in parts)
        if growth > 0 and not is_padded:
            self._larger.add(tensor)
        if tensor in self._larger or (growth == 0 and tensor.is_constant and main.dtype == "i8"):
            self._elements[tensor] = Computed(tensor.axes, element, tensor.origins)

    def expand(self, expr: Expr, only_constants: bool = False) -> Expr:
        """`expr` with its loads of widened tensors replaced by their definitions."""

        def is_expanded(tensor: Tensor) -> bool:
            if only_constants:
                return tensor.is_constant and tensor in self._larger
            return tensor in self._elements

        def change(node: Expr) -> Expr | None:
            if isinstance(node, Load) and is_expanded(node.tensor):
                return self._elements[node.tensor].at(node.indices)
            return None

        if not any(is_expanded(load.tensor) for load in find(expr, Load)):
            return expr
        return scalar.rewrite(expr, {}, change)

    def is_given(self, expr: Expr) -> bool:
        """Whether it is computed from arguments alone, as a weight that is not frozen is."""
        return all(type(load.tensor) is Tensor for load in find(self.expand(expr), Load))
