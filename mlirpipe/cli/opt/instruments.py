"""`--mlir-print-ir-*` and `--mlir-timing`, as observers of the passes that run."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from mlirpipe.cli.opt.flags import Flags
from mlirpipe.pipeline.runner import Setup
from mlirpipe.pipeline.stages import Stage, name_of, text_of
from mlirpipe.pipeline.upstream import Upstream

_LONGEST_TITLE = 200


def printing_options(flags: Flags) -> dict[str, Any]:
    """The keywords for `Operation.get_asm`."""
    return {
        "large_elements_limit": flags.mlir_elide_elementsattrs_if_larger,
        "large_resource_limit": flags.mlir_elide_resource_strings_if_larger,
        "enable_debug_info": flags.mlir_print_debuginfo,
        "pretty_debug_info": flags.mlir_pretty_debuginfo,
        "print_generic_op_form": flags.mlir_print_op_generic,
        "use_local_scope": flags.mlir_print_local_scope,
        "use_name_loc_as_prefix": flags.mlir_use_nameloc_as_prefix,
        "skip_regions": flags.mlir_print_skip_regions,
    }


@dataclass(frozen=True)
class IRPrinter:
    flags: Flags

    @property
    def enabled(self) -> bool:
        return any(
            value for name, value in vars(self.flags).items() if name.startswith("mlir_print_ir")
        )

    @contextlib.contextmanager
    def __call__(self, stage: Stage, op: ir.Operation) -> Iterator[Setup | None]:
        flags, name = self.flags, name_of(stage)
        before = flags.mlir_print_ir_before_all or name in flags.mlir_print_ir_before
        after = flags.mlir_print_ir_after_all or name in flags.mlir_print_ir_after
        if isinstance(stage, Upstream):
            # MLIR prints for its own passes, since only it sees inside its named pipelines.
            yield lambda manager: self._set_up(manager, before, after)
            return
        if before:
            self._dump("Before", stage, op)
        original = self._asm(op) if after and flags.mlir_print_ir_after_change else None
        try:
            yield None
        except Exception:
            if after or flags.mlir_print_ir_after_failure:
                self._dump("After", stage, op, outcome=" Failed")
            raise
        if after and (original is None or original != self._asm(op)):
            self._dump("After", stage, op)

    def _set_up(self, manager: PassManager, before: bool, after: bool) -> None:
        flags = self.flags
        if not (before or after or flags.mlir_print_ir_after_failure):
            return
        sys.stderr.flush()
        manager.enable_ir_printing(
            print_before_all=before,
            print_after_all=after or flags.mlir_print_ir_after_failure,
            print_module_scope=flags.mlir_print_ir_module_scope,
            print_after_change=flags.mlir_print_ir_after_change,
            print_after_failure=flags.mlir_print_ir_after_failure and not after,
            large_elements_limit=flags.mlir_elide_elementsattrs_if_larger,
            large_resource_limit=flags.mlir_elide_resource_strings_if_larger,
            enable_debug_info=flags.mlir_print_debuginfo,
            print_generic_op_form=flags.mlir_print_op_generic,
        )

    def _dump(self, when: str, stage: Stage, op: ir.Operation, outcome: str = "") -> None:
        while self.flags.mlir_print_ir_module_scope and op.parent is not None:
            op = op.parent.operation
        text = text_of(stage)
        text = text if len(text) <= _LONGEST_TITLE else name_of(stage)
        title = f"// -----// IR Dump {when} {type(stage).__name__}{outcome}: {text} //----- //"
        print(title, self._asm(op), "", sep="\n", file=sys.stderr, flush=True)

    def _asm(self, op: ir.Operation) -> str:
        options = printing_options(self.flags)
        options["use_local_scope"] |= op.parent is not None
        return op.get_asm(**options)


@dataclass
class Timer:
    """A tree of times. A pass that runs on many ops or kernels is one line."""

    seconds: float = 0.0
    children: "dict[str, Timer]" = field(default_factory=dict)
    _running: "Timer | None" = None

    def __call__(self, stage: Stage, op: ir.Operation) -> contextlib.AbstractContextManager[None]:
        return self.measuring(name_of(stage))

    @contextlib.contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        parent = self._running or self
        self._running = timer = parent.children.setdefault(name, Timer())
        start = time.perf_counter()
        try:
            yield
        finally:
            timer.seconds += time.perf_counter() - start
            self._running = parent

    def report(self) -> str:
        total = sum(child.seconds for child in self.children.values())
        rule = f"==={'-' * 73}==="
        rows = [*self._rows(0), ("Total", total)]
        return "\n".join(
            [
                *(rule, f"{'... Execution time report ...':^79}".rstrip(), rule),
                f"  Total Execution Time: {total:.4f} seconds\n",
                "  ----Wall Time----  ----Name----",
                *(f"{seconds:10.4f} ({seconds / total:6.1%})  {name}" for name, seconds in rows),
            ]
        )

    def _rows(self, depth: int) -> Iterator[tuple[str, float]]:
        for name, child in self.children.items():
            yield "  " * depth + name, child.seconds
            yield from child._rows(depth + 1)
