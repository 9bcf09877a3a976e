"""Builds transform-dialect schedules from Python functions."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import transform
from torch_mlir.dialects.transform import structured, tune

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import function_writer, functions, selection, structure
from mlirpipe.index_ir.symbols import size_arguments
from mlirpipe.index_ir.tensor import Computed, Graph
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk
from mlirpipe.pipeline.registry import register_pass, suggestion
from mlirpipe.schedule.choices import InfeasibleError, Record, current_record, decide, recording
from mlirpipe.schedule.interpreter import interpret, noting_changes
from mlirpipe.schedule.transform_ops import check_options, load_transform_ops, transform_ops

Handle: TypeAlias = ir.Value
Option = int | bool | str | Sequence[int] | Sequence[str]

MAIN = "__transform_main"
_RESOLVE_SIZES = "transform.apply_patterns.memref.resolve_ranked_shaped_type_result_dims"


class Knob(int):
    """The value that a knob is set to. Given to a transform as it is, it is wired in as a param."""

    handle: Handle


class _DeclinedError(Exception):
    pass


class Schedule:
    """The schedule of one kernel, under construction. Each method appends transform ops."""

    def __init__(self, kernel: ir.Operation, root: Handle, graph: Graph) -> None:
        self._kernel = kernel
        self.graph = graph
        """The kernel's index IR, with the rewrites that the schedule starts with."""
        self.root = root
        """A handle to the kernel, or to a module with only that kernel in it."""
        self.function = self._match(root, ops=["func.func"])
        self.rewrites: list[ir.Operation] = []
        """The ops of the script whose work has been done on `graph`."""

    @property
    def payload(self) -> ir.Operation:
        """The kernel's `func.func`, which nothing changes until the schedule is complete."""
        current_record().reads_scopes = True  # They are in its locations.
        return self._kernel

    @property
    def scopes(self) -> tuple[str, ...]:
        """The scopes of one call of the kernel, with the one that does the most work first.

        A schedule that reads this is run for each call, and calls share a kernel only if it does
        the same to them.
        """
        return selection.scopes_of(self.payload)

    @property
    def stages(self) -> list[Computed]:
        """The tensors that the kernel computes, operands first; each has `name` and `shape`."""
        return structure.stages(self.graph)

    @property
    def kind(self) -> str:
        """`matmul`, `convolution`, `attention`, `softmax`, `norm`, `pooling`, `reduction`, ..."""
        return structure.kind_of(self.stages)

    def only_if(self, condition: object) -> None:
        """Unless `condition` holds, leave this kernel to the next schedule in the pipeline."""
        if not condition:
            raise _DeclinedError

    def only_in(self, *patterns: str) -> None:
        """Decline the kernel in each call that has no scope which one of `patterns` selects."""
        self.only_if(selection.is_in(self.payload, *patterns))

    def require(self, condition: object, what: str) -> None:
        """Rule out choices that do not go together, so that the tuner never compiles them."""
        if not condition:
            raise InfeasibleError(f"the schedule needs {what}")

    def knob(self, name: str, options: Sequence[int], default: int | None = None) -> Knob:
        """A choice for the tuner. Without a `default`, the first option is the default."""
        default = options[0] if default is None else default
        options = sorted({int(option) for option in (*options, default)})
        knob = Knob(decide(name, options, int(default)))
        param = transform.ParamType.get(builder.element_type("i64"))
        selected = builder.integer_attribute(knob)
        knob.handle = tune.knob(param, name, options, selected=selected).result
        return knob

    def stage(self, name: str = "result", inside: Handle | None = None) -> Handle:
        """The op that yields a stage. It has one parallel loop for each dim of that tensor."""
        return self._tagged(attrs.STAGE, name, inside)

    def parts(self, name: str = "result", inside: Handle | None = None) -> Handle:
        """The reductions that a stage is computed from."""
        return self._tagged(attrs.PART_OF, name, inside)

    def interchange(self, op: Handle, order: Sequence[int]) -> Handle:
        """Reorder the loops of an op. Tile sizes then follow the new order."""
        if list(order) == sorted(order):
            return op
        return structured.InterchangeOp(op, iterator_interchange=list(order)).result

    def tile_parallel(
        self, op: Handle, sizes: Sequence[int], mapping: Sequence[str] = ()
    ) -> tuple[Handle, Handle]:
        """Tile with an `scf.forall`, which threads share. Returns the tile and the loop."""
        ids = ir.ArrayAttr.get(list(map(ir.Attribute.parse, mapping))) if mapping else None
        tiling = structured.TileUsingForallOp(op, tile_sizes=_wired(sizes), mapping=ids)
        return tiling.tiled_op, tiling.forall_op

    def tile(self, op: Handle, sizes: Sequence[int], order: Sequence[int] | None = None) -> Handle:
        """Tile with `scf.for` loops, nested in `order`. A size of 0 leaves a loop whole."""
        if not any(sizes):
            return op
        tiling = structured.TileUsingForOp(op, sizes=_wired(sizes), interchange=order)
        return tiling.tiled_linalg_op

    def fuse(self, producer: Handle, loop: Handle) -> Handle:
        """Compute, in each iteration of `loop`, the piece of `producer` that it reads."""
        # Equal slices must be one op, or the producer is fused once for each.
        self.eliminate_duplicates()
        return structured.FuseIntoContainingOp(producer, loop).new_containing_op

    def vectorize(self, tile: Handle, lanes: int, **options: Option) -> Handle:
        """Compute a tile in vector registers: see `mlirpipe.vectorize`."""
        return self.apply("vectorize", tile, lanes=lanes, **options)

    def apply(self, name: str, target: Handle, **options: Option) -> Any:
        """Append the op `mlirpipe.<name>`. Returns its handle or handles, or else `target`."""
        definition = transform_ops().get(f"mlirpipe.{name}")
        if definition is None:
            known = [each.removeprefix("mlirpipe.") for each in transform_ops()]
            raise CompileError(f"there is no transform op '{name}'{suggestion(name, known)}")
        knobs = {key: value for key, value in options.items() if isinstance(value, Knob)}
        attributes = {key: _attribute(value) for key, value in options.items() if key not in knobs}
        if knobs:
            attributes["knobs"] = _attribute(list(knobs))
        operands = [target, *(knob.handle for knob in knobs.values())]
        handles = [transform.AnyOpType.get()] * definition.results
        op = ir.Operation.create(definition.name, handles, operands, attributes).operation
        if definition.change_graph and target == self.function and self._is_untouched_before(op):
            check_options(definition, options)
            definition.change_graph(self.graph, **options)
            self.rewrites.append(op)
        return tuple(op.results) if len(op.results) > 1 else next(iter(op.results), target)

    def _is_untouched_before(self, op: ir.Operation) -> bool:
        """Whether `graph` still is the kernel that `op` will meet."""
        earlier = [each.operation for each in op.block.operations][1:-1]
        return op.block == self.function.owner.operation.block and all(
            each.name == "transform.tune.knob" or each in self.rewrites for each in earlier
        )

    def eliminate_duplicates(self) -> None:
        if size_arguments(self._kernel):
            # Tiling asks its operands for their sizes, which would keep a fused producer alive.
            with ir.InsertionPoint(transform.ApplyPatternsOp(self.function).patterns):
                ir.Operation.create(_RESOLVE_SIZES)
        transform.apply_cse(self.function)

    def clean_up(self) -> None:
        """Canonicalise, and remove the linalg ops that vectorising left unused."""
        with ir.InsertionPoint(transform.ApplyPatternsOp(self.function, apply_cse=True).patterns):
            ir.Operation.create(_RESOLVE_SIZES)
            transform.ApplyCanonicalizationPatternsOp()

    def _tagged(self, tag: str, name: str, inside: Handle | None) -> Handle:
        found = self._match(inside or self.function, op_attrs={tag: ir.StringAttr.get(name)})
        self.apply("expect", found)
        return found

    def _match(self, inside: Handle, **filters: Any) -> Handle:
        return structured.MatchOp(transform.AnyOpType.get(), inside, **filters).result


def _wired(sizes: Sequence[int]) -> list[Handle | int]:
    # Upstream counts the loops that tiling makes from the sizes that are not a literal 0.
    return [size.handle if isinstance(size, Knob) and size else int(size) for size in sizes]


def _attribute(value: Option) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return builder.integer_attribute(value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    return ir.ArrayAttr.get([_attribute(item) for item in value])


def register_schedule(name: Any = None) -> Any:
    """Make a function of a `Schedule` into a pass, which schedules each kernel that has none yet.

    Keyword parameters become the options of the pass, as with `register_pass`.
    """
    if callable(name):
        return register_schedule()(name)

    def register(build: Callable[..., None]) -> Any:
        @functools.wraps(build)
        def run(module: ir.OpView, **options: Any) -> None:
            configured = functools.partial(build, **options)
            if info.is_builtin:
                return schedule_kernels(module, configured)
            _split_by_script(module, configured)
            with noting_changes(module.operation, info.name):
                schedule_kernels(module, configured, is_trusted=False)

        run.__signature__ = inspect.signature(build)  # type: ignore[attr-defined]
        registered: Any = register_pass(name, anchor="builtin.module")(run)
        info = registered.__pass__
        info.cls.is_schedule, info.cls.is_users_schedule = True, not info.is_builtin
        return registered

    return register


def _split_by_script(module: ir.OpView, build: Callable[[Schedule], None]) -> None:
    """Where a module has the calls too, those that `build` treats differently get a kernel each."""

    def outcome(kernel: ir.Operation, site: selection.Site) -> tuple[Hashable, bool]:
        ir.SymbolTable(module).insert(copy := kernel.clone(ip=ir.InsertionPoint(kernel)).operation)
        selection.relocate(copy, site)
        try:
            with recording(Record({}, applies=False)) as record:
                if graph := functions.try_read(copy):
                    schedule_kernel(copy, graph, build)
        finally:
            copy.erase()
        return tuple(record.scripts), record.reads_scopes

    for kernel in filter(functions.awaits_a_schedule, functions.kernels(module)):
        if len(sites := selection.sites_of(kernel)) > 1 and outcome(kernel, sites[0])[1]:
            selection.split_kernel(kernel, functools.partial(outcome, kernel))


def schedule_kernels(
    module: ir.OpView, build: Callable[[Schedule], None], is_trusted: bool = True
) -> None:
    """Build and apply a schedule for each kernel that is still linalg on tensors."""
    record = current_record()
    for kernel in filter(functions.awaits_a_schedule, functions.kernels(module)):
        if record.scripts and not record.applies:
            return
        if graph := functions.try_read(kernel):
            schedule_kernel(kernel, graph, build, is_trusted)
        functions.mark_scheduled(kernel)


def schedule_kernel(
    kernel: ir.Operation, graph: Graph, build: Callable[[Schedule], None], is_trusted: bool = True
) -> None:
    record = current_record()
    load_transform_ops(kernel.context)
    decided = len(record.decisions)
    script = ir.Module.create(kernel.location)
    script.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
    with ir.InsertionPoint(script.body), kernel.location:
        read_only = [{"transform.readonly": ir.UnitAttr.get()}]
        main = transform.NamedSequenceOp(MAIN, [transform.AnyOpType.get()], [], arg_attrs=read_only)
        with ir.InsertionPoint(main.body):
            schedule = Schedule(kernel, main.bodyTarget, graph)
            try:
                with selection.split_only_by(None):
                    build(schedule)
            except _DeclinedError:
                del record.decisions[decided:]
                return
            transform.YieldOp()
    _drop_unused_handles(main)
    record.scripts.append(text := str(script))
    if not record.applies:
        return
    script.operation.verify()
    if schedule.rewrites:
        with kernel.location:
            function_writer.replace_kernel(kernel, graph)
        for op in schedule.rewrites:
            op.erase()
    interpret(main.operation, kernel, text, is_trusted)


def _drop_unused_handles(sequence: ir.OpView) -> None:
    """Drop unused results of our ops, so that scripts go on matching their tuning records."""
    for op in walk(sequence, *transform_ops()):
        if op.results and not any(next(iter(result.uses), None) for result in op.results):
            attributes = {key: op.attributes[key] for key in op.attributes}
            place = ir.InsertionPoint(op)
            ir.Operation.create(
                op.name, [], list(op.operands), attributes, loc=op.location, ip=place
            )
            op.erase()
