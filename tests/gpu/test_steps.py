"""The default schedules: upstream's ops tile, and small ops of ours each do one step."""

import re

import pytest
import torch
from emulated import check
from random_kernels import randn
from torch import nn
from torch_mlir import ir
from torch_mlir.dialects import arith

import mlirpipe
from mlirpipe.errors import CompileError
from mlirpipe.mlir.context import body, walk
from mlirpipe.schedule.transform_ops import transform_op

MATMUL = ("stage_operands", "multiply_tiles", "pipeline", "store_tile")


def default_script(model, *args):
    return mlirpipe.compile(model, args, target="sm_80").kernels[0].schedule


def with_script(script):
    return mlirpipe.Pipeline.default("sm_80").insert_before("mlirpipe-gpu-schedule", script)


def ops_of(script):
    return re.findall(r'(?:"mlirpipe|structured)\.(?!match|expect)(\w+)', script)


def with_epilogue(a, b):
    return (a @ b).tanh()


def operands(dtype):
    return randn(50, 72, dtype=dtype) / 4, randn(72, 40, dtype=dtype) / 4


def test_the_defaults_tile_and_map_with_upstreams_ops():
    matmul = default_script(with_epilogue, *operands(torch.half))
    assert ops_of(matmul) == ["normalize", "tile_using_forall", "tile_using_for", *MATMUL]
    assert "mapping = [#gpu.block<y>, #gpu.block<x>]" in matmul
    for model, last in ((torch.tanh, "store_tile"), (nn.Softmax(-1), "reduce_rows")):
        script = default_script(model, randn(50, 72))
        assert ops_of(script) == ["normalize", "tile_using_forall", last]
        assert "mapping = [#gpu.block<x>]" in script


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
@pytest.mark.parametrize("count", range(len(MATMUL)))
def test_a_matmuls_schedule_may_stop_after_any_step(count, dtype):
    script = default_script(with_epilogue, *operands(dtype))
    for name in MATMUL[count:]:
        script = re.sub(rf'.*"mlirpipe.{name}".*', "", script)
    check(with_epilogue, *operands(dtype), pipeline=with_script(script))


@transform_op("test_negate", consumes=False, keeps_handles=True)
def negate(kernel, stage: str):
    """Negates what a stage yields."""
    (op,) = (op for op in walk(kernel) if str(op.attributes.get("mlirpipe.stage")) == f'"{stage}"')
    end = body(op).operations[len(body(op).operations) - 1]
    with ir.InsertionPoint(end):
        end.operands[0] = arith.negf(end.operands[0])


def negating(script, stage, before):
    ours = f'"mlirpipe.test_negate"(%0) {{stage = "{stage}"}} : (!transform.any_op) -> ()'
    return with_script(re.sub(rf'.*"mlirpipe.{before}"', rf"{ours}\n\g<0>", script))


@pytest.mark.parametrize(
    ("model", "stage", "before"),
    [
        (with_epilogue, "left", "stage_operands"),
        (with_epilogue, "result", "pipeline"),
        (lambda a, b: a * b[:50, :1], "result", "store_tile"),
        (lambda a, b: a.softmax(-1), "result", "reduce_rows"),
    ],
)
def test_a_users_op_in_the_middle_takes_effect(model, stage, before):
    args = operands(torch.float)
    pipeline = negating(default_script(model, *args), stage, before)
    compiled = mlirpipe.compile(model, args, target="sm_80", emulate=True, pipeline=pipeline)
    torch.testing.assert_close(compiled(*args), -model(*args))


def test_a_product_that_was_changed_is_refused_and_not_multiplied_as_before():
    args = operands(torch.half)
    pipeline = negating(default_script(with_epilogue, *args), "product", "multiply_tiles")
    with pytest.raises(CompileError, match="must only multiply and add"):
        check(with_epilogue, *args, pipeline=pipeline)
