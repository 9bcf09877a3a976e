"""Reads the elements of constants that the bindings cannot."""

import re

from torch_mlir import ir

from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, run_upstream


def is_resource(value: ir.Attribute) -> bool:
    return type(value) is ir.Attribute and str(value).startswith("dense_resource")


def inlined(resource: ir.Attribute, kind: ir.Type) -> ir.Attribute | None:
    """The bytes of a `dense_resource` as a `dense` attribute, or None if they have been elided."""
    # The bindings give a resource's bytes only in print, after four that hold its alignment.
    holder = ir.Module.create(ir.Location.unknown(kind.context))
    holder.operation.attributes["mlirpipe.resource"] = resource
    digits = re.search(r': "0x\w{8}(\w+)"', str(holder))
    return ir.Attribute.parse(f'dense<"0x{digits[1]}"> : {kind}') if digits else None


def bits_of(floats: ir.Attribute, integers: ir.Type) -> ir.Attribute:
    """A dense constant's floats as bits, by MLIR's folding: the bindings cannot read every type."""
    holder = ir.Module.create()
    with ir.InsertionPoint(holder.body):
        function = builder.new_function("bits", [])
    with ir.InsertionPoint(body(function)):
        constant = builder.create("arith.constant", floats.type, value=floats)
        bits = builder.create("arith.bitcast", integers, [constant])
    builder.finish_function(function, [bits])
    run_upstream(holder, "canonicalize")
    return body(function).operations[0].attributes["value"]
