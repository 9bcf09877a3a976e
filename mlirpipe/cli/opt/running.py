"""`--run`: runs a function that prints, as upstream's tests do with `mlir-runner`.

The functions on tensors that it calls are compiled apart from it, as a model is: they alone go
through the passes, and then through the rest of the CPU's pipeline.
"""

import ctypes
import os
import signal
import tempfile
from collections.abc import Callable, Iterable

import llvmlite.binding as llvm
from torch_mlir import ir
from torch_mlir.dialects import bufferization, func, memref, tensor

from mlirpipe.cli.opt.printing import PRINTERS
from mlirpipe.compiler import targets
from mlirpipe.cpu.lowering import codegen
from mlirpipe.cpu.machines.machine import NATIVE, machine_named
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import functions, updates
from mlirpipe.index_ir.symbols import size_arguments
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.isolation import fork_quietly
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.fuse import Fuse
from mlirpipe.passes.name_sizes import requirements, unnamed_arguments
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.runtime.cpu.architectures import require_features
from mlirpipe.schedule.target import target_of
from mlirpipe.sizes import symbol, value_of

_TO_LLVM = (
    "convert-elementwise-to-linalg",
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops}",
    "convert-bufferization-to-memref,convert-linalg-to-loops,scf-forall-to-for",
    "func.func(lower-vector-multi-reduction,lower-vector-mask),convert-vector-to-scf",
    "expand-strided-metadata,lower-affine,arith-expand,convert-math-to-llvm,convert-math-to-libm",
    "convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts",
)


def run_module(module: ir.Module, entry: str, transform: Callable[[ir.Module], object]) -> bytes:
    """What `@entry` prints. `transform` runs the passes of the command line."""
    with module.operation.location:
        driver, called = _take_out_driver(module, entry)
    transform(module)
    if (name := target_of(module) or NATIVE).startswith("sm_"):
        raise CompileError("--run is for the CPU: `mlirpipe run --emulate` runs a GPU's kernels")
    require_features((machine := machine_named(name)).features)
    if called:
        targets.finish_lowering(module)
    Pipeline(_TO_LLVM).run(_without_schedules(driver))
    with module.operation.location:
        parts = [_without_schedules(module), driver] if called else [driver]
        objects = [codegen.object_code(codegen.to_llvm_ir(p, machine), machine) for p in parts]
    return _printed(objects, [called, [entry]][-len(objects) :])


def _take_out_driver(module: ir.Module, entry: str) -> tuple[ir.Module, list[str]]:
    """The module that holds `@entry`, and the functions on tensors that it leaves in `module`."""
    ops = (op.operation for op in body(module).operations)
    known = {builder.name_of(op): op for op in ops if "sym_name" in op.attributes}
    main = known.get(entry)
    if (
        main is None
        or main.name not in ("func.func", "llvm.func")
        or not len(main.regions[0].blocks)
    ):
        raise CompileError(f"there is no function '@{entry}' to run")
    if body(main).arguments or any(op.operands for op in walk(main, "func.return", "llvm.return")):
        raise LocatedError(f"'@{entry}' must take and return nothing to be run", origin_of(main))
    own = _reached([main], known, lambda op: not _computes_on_tensors(op))
    used = (name for each in own for op in walk(each) for name in _symbols_in(op))
    called = {name: known[name] for name in sorted(used) if known.get(name, main) not in own}
    if not called:
        return module, []
    driver = ir.Module.create()
    shared = _reached(called.values(), known, lambda _: True)
    for op in (op for op in known.values() if op in own):
        driver.body.append(op.clone(ip=False) if op in shared else op)
    for callee in called.values():
        if "sym_visibility" in callee.attributes:  # Or a pass would drop it as unused.
            del callee.attributes["sym_visibility"]
    if any(map(unnamed_arguments, called.values())):
        Fuse().prepare(module.operation.opview)
    for call in walk(driver, "func.call"):
        if (name := call.attributes["callee"].value) in called:
            with ir.InsertionPoint(call), call.location:
                _call_by_address(call, called[name], driver)
    return driver, list(called)


def _reached(
    roots: Iterable[ir.Operation],
    known: dict[str, ir.Operation],
    enters: Callable[[ir.Operation], bool],
) -> set[ir.Operation]:
    """`roots`, and the functions and globals that they use."""
    found, pending = set(), list(roots)
    while pending:
        if (current := pending.pop()) not in found:
            found.add(current)
            used = (name for op in walk(current) for name in _symbols_in(op) if name in known)
            pending += filter(enters, map(known.__getitem__, used))
    return found


def _symbols_in(op: ir.Operation) -> list[str]:
    attributes = (op.attributes[name] for name in op.attributes)
    return [each.value for each in attributes if isinstance(each, ir.FlatSymbolRefAttr)]


def _computes_on_tensors(function: ir.Operation) -> bool:
    """One that returns nothing, or prints, is a part of the driver."""
    if function.name != "func.func" or not len(function.regions[0].blocks):
        return False
    results = function.attributes["function_type"].value.results
    on_tensors = results and all(isinstance(each, ir.RankedTensorType) for each in results)
    callees = {call.attributes["callee"].value for call in walk(function, "func.call")}
    return bool(on_tensors) and not walk(function, "vector.print") and not callees & PRINTERS.keys()


def _call_by_address(call: ir.Operation, callee: ir.Operation, driver: ir.Module) -> None:
    """As `mlirpipe-cpu-lower` has it: operands, results that update none of them, and sizes."""
    operands, sizes = list(map(_before_casts, call.operands)), list[int]()
    shapes = [result.type.shape for result in call.results]
    if count := len(size_arguments(callee)):
        arguments, results = functions.signature(callee)
        operands = operands[: len(arguments)]
        given = [getattr(operand.type, "shape", []) for operand in operands]
        pairs = [
            p for a, s in zip(arguments, given, strict=True) for p in zip(a.shape, s, strict=True)
        ]
        sizes = [dict(pairs).get(symbol(number), -1) for number in range(count)]
        if min(sizes) < 0 or any(size < 0 for _, size in pairs):
            raise LocatedError("--run needs operands of static shapes here", origin_of(call))
        fits = all(value_of(declared, sizes) == size for declared, size in pairs)
        if not fits or any(value_of(margin, sizes) < 0 for margin in requirements(callee)):
            raise LocatedError("the operands' shapes do not fit each other", origin_of(call))
        shapes = [[value_of(size, sizes) for size in result.shape] for result in results]
    passed, updated = list(map(_copied, operands)), updates.updated_arguments(callee)
    buffers = [
        passed[updated[n]] if n in updated else _allocated(shape, result.type.element_type)
        for n, (result, shape) in enumerate(zip(call.results, shapes, strict=True))
    ]
    passed += [buffer for n, buffer in enumerate(buffers) if n not in updated]
    passed = [*map(_address_of, passed), *map(builder.index_constant, sizes)]
    if (name := builder.name_of(callee)) not in ir.SymbolTable(driver.operation):
        signature = ir.FunctionType.get([value.type for value in passed], [])
        func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(driver.body))
    func.CallOp([], name, passed)
    for result, buffer in zip(call.results, buffers, strict=True):
        kind = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
        value = bufferization.to_tensor(kind, buffer, restrict=True)
        result.replace_all_uses_with(tensor.cast(result.type, value))
    call.erase()


def _before_casts(value: ir.Value) -> ir.Value:
    while getattr(value.owner, "name", "") == "tensor.cast" and not value.type.has_static_shape:
        value = value.owner.operands[0]
    return value


def _allocated(shape: list[int], element: ir.Type) -> ir.Value:
    return memref.alloc(ir.MemRefType.get(shape, element), [], [], alignment=64)


def _copied(value: ir.Value) -> ir.Value:
    if not isinstance(value.type, ir.RankedTensorType):
        return value
    buffer = _allocated(value.type.shape, value.type.element_type)
    bufferization.materialize_in_destination(None, value, buffer, writable=True)
    return buffer


def _address_of(value: ir.Value) -> ir.Value:
    is_buffer = isinstance(value.type, ir.MemRefType)
    return memref.extract_aligned_pointer_as_index(value) if is_buffer else value


def _without_schedules(module: ir.Module) -> ir.Module:
    for op in list(body(module).operations):
        if op.operation.name == "builtin.module" or op.operation.name.startswith("transform."):
            op.erase()
    return module


def _printed(objects: list[bytes], exported: list[list[str]]) -> bytes:
    """Link the objects, each to those before it, and call the last one's function in a child."""

    def work() -> None:
        libc, jit = ctypes.CDLL(None), llvm.create_lljit_compiler(use_jit_link=True)
        libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)
        known = {name: ctypes.cast(each, ctypes.c_void_p).value for name, each in PRINTERS.items()}
        linked: list[llvm.ResourceTracker] = []
        for code, names in zip(objects, exported, strict=True):
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in known.keys() - names:
                library.import_symbol(name, known[name])
            for name in names:
                library.export_symbol(name)
            try:
                linked.append(library.link(jit, f"part{len(linked)}"))
            except RuntimeError as error:
                os.write(2, str(error).encode())
                raise
            known |= {name: linked[-1][name] for name in names}
        ctypes.CFUNCTYPE(None)(linked[-1][exported[-1][0]])()

    with tempfile.TemporaryFile() as output:
        status = os.waitstatus_to_exitcode(os.waitpid(fork_quietly(work, output), 0)[1])
        output.seek(0)
        printed = output.read()
    if status:
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        said = printed.decode(errors="replace").strip()
        raise CompileError(f"'@{exported[-1][0]}' stopped with {how}{said and ': '}{said}")
    return printed
