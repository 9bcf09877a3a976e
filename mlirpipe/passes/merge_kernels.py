"""Keeps one of each set of identical kernels."""

import re
from collections import Counter
from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir import functions, named_ops
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk
from mlirpipe.pipeline.registry import register_pass


@register_pass("mlirpipe-merge-kernels", anchor="builtin.module")
@dataclass(frozen=True)
class MergeKernels:
    """Keep one of each set of kernels that differ only in names and locations, and number them."""

    def run(self, module: ir.OpView) -> None:
        calls = walk(module, "func.call")
        called = {call.attributes["callee"].value for call in calls}
        taken = set(map(builder.name_of, functions.entry_points(module)))
        first: dict[str, str] = {}
        renamed: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for kernel in functions.kernels(module):
            old, text = builder.name_of(kernel), structure_text(kernel)
            if text in first or (calls and old not in called):
                renamed[old] = first.get(text, old)
                kernel.erase()
                continue
            kind = re.sub(r"(_\d+)+$", "", old)
            while (new := f"{kind}_{counts[kind]}") in taken:
                counts[kind] += 1
            taken.add(new)
            first[text] = renamed[old] = new
            kernel.attributes["sym_name"] = ir.StringAttr.get(new)
        for call in walk(module, "func.call"):
            old = call.attributes["callee"].value
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(renamed.get(old, old))


def structure_text(kernel: ir.Operation) -> str:
    """A kernel's identity: its IR with no name and no locations."""
    text = named_ops.generic_text(kernel)
    return text[text.index("(") :]
