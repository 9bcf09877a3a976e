"""A tensor map in the IR: a cast of a buffer, on the host, whose attribute describes the tensor."""

import dataclasses

from torch_mlir import ir

from mlirpipe.runtime.program.plan import TensorMap
from mlirpipe.sizes import parse

TENSOR_MAP = "mlirpipe.tensor_map"
_FIELDS = [field.name for field in dataclasses.fields(TensorMap)][1:]


def tensor_map(buffer: ir.Value, described: TensorMap) -> ir.Value:
    """A TMA descriptor of `buffer`, which the enclosing launch gets as a parameter."""
    values = {name: getattr(described, name) for name in _FIELDS}
    texts = {
        k: ir.StringAttr.get(str(list(v) if isinstance(v, tuple) else v)) for k, v in values.items()
    }
    return ir.Operation.create(
        "builtin.unrealized_conversion_cast",
        [ir.Type.parse("!llvm.ptr")],
        [buffer],
        {TENSOR_MAP: ir.DictAttr.get(texts)},
        ip=ir.InsertionPoint(ir.InsertionPoint.current.block.owner),
    ).result


def is_tensor_map(value: ir.Value) -> bool:
    return TENSOR_MAP in getattr(value.owner, "attributes", ())


def described_by(value: ir.Value, slot: int) -> TensorMap:
    texts = value.owner.attributes[TENSOR_MAP]
    fields = (parse(texts[name].value) for name in _FIELDS)
    return TensorMap(slot, *(tuple(each) if isinstance(each, list) else each for each in fields))  # type: ignore[arg-type]
