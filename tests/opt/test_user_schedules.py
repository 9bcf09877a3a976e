"""Schedules of a user's own give right numbers or a located error, and never end the process."""

import os
import warnings

import pytest
import torch
from eager import check
from torch_mlir import ir

import mlirpipe
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.schedule.transform_ops import transform_op

ANY = "!transform.any_op"


def match(name, what, inside="%root"):
    return f"{name} = transform.structured.match {what} in {inside} : ({ANY}) -> {ANY}"


MATMUL = match("%mm", 'ops{["linalg.matmul"]}')
GENERIC = match("%mm", 'ops{["linalg.generic"]} attributes {mlirpipe.part_of = "result"}')
KERNEL = match("%k", "attributes {mlirpipe.kernel}")


def script(*lines):
    body = "\n".join(lines)
    return f"""module attributes {{transform.with_named_sequence}} {{
  transform.named_sequence @__transform_main(%root: {ANY} {{transform.readonly}}) {{
{body}
    transform.yield
  }}
}}"""


def tiling(op, sizes, count):
    results = ", ".join([ANY] * (count + 1))
    tile = f"transform.structured.{op} %mm tile_sizes {sizes}"
    return f"%t, %l:{count} = {tile} : ({ANY}) -> ({results})"


def forall(sizes):
    return tiling("tile_using_forall", sizes, 1)


def loops(sizes):
    return tiling("tile_using_for", sizes, sum(map(bool, sizes)))


def before_the_default(schedule):
    return {
        "pipeline": mlirpipe.Pipeline.default().insert_before("mlirpipe-cpu-schedule", schedule)
    }


def checked(schedule, sizes=(40, 48, 64), function=torch.matmul):
    m, n, k = sizes
    args = torch.randn(m, k), torch.randn(k, n)
    return check(function, *args, options=before_the_default(schedule), atol=1e-4, rtol=1e-4)


def multiplies_only_vectors(kernel):
    lines = [
        line for line in kernel.ir("llvm").splitlines() if "fmul" in line or "llvm.fma" in line
    ]
    return bool(lines) and all(" x float>" in line for line in lines)


def test_a_named_matmul_is_matched_and_upstream_vectorises_it():
    schedule = script(MATMUL, loops([4, 16, 8]), f"transform.structured.vectorize %t : {ANY}")
    (kernel,) = checked(schedule).kernels
    assert "linalg.matmul" in kernel.ir("linalg")
    assert "vector.multi_reduction" in kernel.ir("scheduled")


@pytest.mark.parametrize(
    "lines",
    [(GENERIC, forall([32])), (MATMUL, loops([0, 0, 24])), (MATMUL, forall([7, 32]))],
    ids=["rows", "ragged K", "rows and columns"],
)
def test_the_default_finishes_what_a_schedule_only_tiled(lines):
    (kernel,) = checked(script(*lines), (45, 48, 67), lambda a, b: (a @ b).relu() + 1).kernels
    scheduled = kernel.ir("scheduled")
    assert "mlirpipe.scheduled" in scheduled and "scf.for" in scheduled and "linalg." in scheduled
    assert multiplies_only_vectors(kernel)


@pytest.mark.parametrize("results", [f"{ANY}", "()"])
def test_a_stale_handle_is_an_error_at_its_use(results):
    pack = (
        f'{"%new = " * (results != "()")}"mlirpipe.pack"(%k) {{width = 16}} : ({ANY}) -> {results}'
    )
    with pytest.raises(PassError, match=r"(?s)(stale|invalidated).*:6\)\nnote: .*:5\)"):
        checked(script(KERNEL, MATMUL, pack, forall([4, 16])))


def test_the_handle_that_pack_returns_leads_to_the_new_ops():
    pack = f'%new = "mlirpipe.pack"(%k) {{width = 16}} : ({ANY}) -> {ANY}'
    stage = match("%mm", 'attributes {mlirpipe.stage = "result"}', "%new")
    vectorize = f'%ops = "mlirpipe.vectorize"(%t) {{lanes = 8}} : ({ANY}) -> {ANY}'
    note = f'transform.annotate %ops "mine" : {ANY}'
    (kernel,) = checked(script(KERNEL, pack, stage, forall([4, 16]), vectorize, note)).kernels
    assert "{mine}" in kernel.ir("scheduled")


def test_a_users_op_returns_handles_and_may_be_defined_after_a_compile():
    check(torch.relu, torch.randn(3))

    @transform_op("find_products", consumes=False, results=1, keeps_handles=True)
    def find_products(kernel):
        return [op for op in walk(kernel) if "mlirpipe.part_of" in op.attributes]

    def in_eights(s):
        s.tile_parallel(s.apply("find_products", s.function), [8, 0])

    (kernel,) = checked(mlirpipe.register_schedule(in_eights)).kernels
    assert "in (5)" in kernel.ir("scheduled")


def test_a_schedule_sees_the_tensors_that_its_rewrites_add():
    seen = []

    def packing(s):
        s.apply("pack", s.function, width=16)
        seen.append([(tensor.name, tensor.shape) for tensor in s.stages])

    checked(mlirpipe.register_schedule(packing))
    assert seen[0] == [("result.operand0", (3, 64, 16)), ("result", (40, 48))]


def test_a_schedule_that_changes_no_kernel_is_warned_of_once():
    idle = script(MATMUL.replace("linalg.matmul", "linalg.matvec"), forall([4]))
    with pytest.warns(UserWarning, match=r"changed no kernel.*linalg.matmul") as caught:
        checked(idle, function=lambda a, b: (a @ b).softmax(1))
    assert len(caught) == 1


def test_a_schedule_that_changes_one_kernel_of_several_is_not():
    def split_by_a_fallback(a, b):
        return torch.special.bessel_j0(a @ b).exp()

    options = before_the_default(script(MATMUL, forall([4])))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(
            split_by_a_fallback,
            torch.randn(8, 4),
            torch.randn(4, 8),
            fallback=True,
            options=options,
        )


def test_an_abort_while_a_schedule_is_applied_is_an_error():
    @transform_op("abort", consumes=False)
    def abort(kernel):
        os.write(2, b"Assertion failed")
        os.abort()

    with pytest.raises(mlirpipe.Error, match="SIGABRT: Assertion failed"):
        checked(script(KERNEL, f'"mlirpipe.abort"(%k) : ({ANY}) -> ()'))


def test_an_abort_in_llvm_is_an_error():
    def use_an_instruction_of_another_target(module):
        for end in walk(module, "func.return"):
            with ir.InsertionPoint(end):
                name = ir.StringAttr.get("llvm.nvvm.membar.gl")
                sizes = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0])}
                bundles = {"op_bundle_sizes": ir.DenseI32ArrayAttr.get([])}
                ir.Operation.create(
                    "llvm.call_intrinsic", attributes={"intrin": name, **sizes, **bundles}
                )

    default = mlirpipe.Pipeline.default()
    pipeline = default.insert_before("mlirpipe-cpu-lower", use_an_instruction_of_another_target)
    with pytest.raises(mlirpipe.Error, match=r"stopped with .*Cannot select"):
        mlirpipe.compile(torch.relu, (torch.randn(8),), pipeline=pipeline)


@pytest.mark.parametrize(("level", "widest"), [("x86-64-v2", "xmm"), ("x86-64-v3", "ymm")])
def test_a_level_limits_the_instructions(level, widest):
    compiled = check(
        torch.matmul, torch.randn(9, 33), torch.randn(33, 40), options={"target": level}
    )
    (kernel,) = compiled.kernels
    assert max(name for name in ("xmm", "ymm", "zmm") if name in kernel.ir("asm")) == widest
    assert f'mlirpipe.target = "{level}"' in kernel.ir("scheduled")
