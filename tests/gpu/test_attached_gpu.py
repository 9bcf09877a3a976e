"""What depends on having a GPU, with torch's answers about it, or its tensors, faked."""

import functools
import os
import pickle

import pytest
import torch
from emulated import check
from random_kernels import randn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler import records, targets
from mlirpipe.records.database import Database, TuningRecord
from mlirpipe.report.agreement import without_tf32
from mlirpipe.tuning.workers import sandbox

aten = torch.ops.aten
GPUS = [("A100", (8, 0)), ("H100", (9, 0)), ("B200", (10, 0)), ("unknown", (9, 9))]


def attach(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda n=None: GPUS[n or 0][0])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda n=None: GPUS[n or 0][1])


def test_the_target_is_that_of_the_gpu_that_holds_the_inputs(monkeypatch):
    attach(monkeypatch)
    found = [targets.resolve("cuda", gpu=number) for number in range(len(GPUS))]
    assert [target.name for target in found] == ["sm_80", "sm_90a", "sm_100", "sm_90"]
    assert (found[1].hardware, found[1].device) == ("H100", "cuda:1")
    assert targets.resolve("sm_90a", gpu=2).is_estimated


def kernel_of(side, **options):
    x = torch.zeros(side, side)
    return mlirpipe.compile(torch.mm, (x, x.clone()), target="sm_80", **options).kernels[0]


def test_with_a_gpu_only_a_large_matmul_goes_to_cublas(monkeypatch):
    assert "call_cublas" not in kernel_of(2048).schedule
    attach(monkeypatch)
    assert "call_cublas" in kernel_of(2048).schedule
    assert "call_cublas" not in kernel_of(64).schedule


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("choices", [{"cublas": 1}, {"cublas": 0, "stages": 2}])
def test_a_record_from_a_gpu_applies_on_a_machine_with_none(choices, monkeypatch, tmp_path):
    path = tmp_path / "records.db"
    with monkeypatch.context() as patches:
        attach(patches)
        kernel = kernel_of(2048)
        source, builder = kernel._use.source, kernel._builder
        script = records.script_of(builder.build(source, choices))
        key = records.key_of(source, builder)
        Database(path).adopt([TuningRecord(key, "", "matmul", choices, script, 1, 2, True, 0)])
        assert kernel_of(2048, database=path).schedule == script
    assert kernel_of(2048, database=path).schedule == script


def fail(on_the_device):
    torch.cuda._initialized = on_the_device
    raise RuntimeError("an illegal address")


def test_a_worker_is_replaced_after_a_fault_on_the_device():
    def run(call):
        return sandbox.attend(sandbox.Job(pickle.dumps(call), False, 60, 120))

    first = run(os.getpid)
    assert "illegal" in run(functools.partial(fail, False)).reason
    assert run(os.getpid) == first
    assert "illegal" in run(functools.partial(fail, True)).reason
    assert run(os.getpid) != first


def test_a_reference_is_computed_with_tf32_off():
    with without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_a_square_root_is_rounded():
    compiled, _ = check(torch.sqrt, randn(40).abs())
    assert "sqrt.rn.f32" in compiled.kernels[0].ir("ptx")
    assert "approx" not in compiled.kernels[0].ir("ptx")


def test_reduce_overhead_leaves_an_index_check_to_the_device(monkeypatch):
    from mlirpipe.api import backend

    def emulating(module, inputs, mode):
        options = {"target": "sm_80", "emulate": True}
        return backend.backend(module, inputs, mode=mode, options=options)

    table, rows = randn(9, 8), torch.tensor([1, 8])
    look_up = torch.compile(
        lambda i: F.embedding(i, table), backend=emulating, mode="reduce-overhead"
    )
    assert torch.equal(look_up(rows), table[rows])
    with pytest.raises(RuntimeError, match="mlirpipe: an index is out of range"):
        look_up(rows + 1)


CUDA_ATTENTION = {
    "flash": lambda q, k, v, _: aten._scaled_dot_product_flash_attention(
        q, k, v, 0.0, True, scale=0.3
    ),
    "efficient": lambda *operands: aten._scaled_dot_product_efficient_attention(
        *operands, False, 0.0, True, scale=0.3
    ),
    "cudnn": lambda *operands: aten._scaled_dot_product_cudnn_attention(
        *operands, False, 0.0, True, False, scale=0.3
    ),
}


@pytest.mark.parametrize("name", CUDA_ATTENTION)
def test_cudas_own_attention_is_compiled(name):
    def model(*operands):
        return CUDA_ATTENTION[name](*operands)[0]

    operands = *randn(3, 1, 2, 24, 16, dtype=torch.half), randn(1, 2, 24, 24, dtype=torch.half)
    operands = tuple(x.clone() for x in operands)
    compiled = mlirpipe.compile(model, operands, target="sm_80", emulate=True, fallback=False)
    assert "map_attention" in compiled.kernels[0].schedule
    mask = torch.full((24, 24), -torch.inf).triu(1) + operands[3] * (name != "flash")
    expected = F.scaled_dot_product_attention(*(x.float() for x in operands[:3]), mask, scale=0.3)
    torch.testing.assert_close(compiled(*operands).float(), expected, atol=4e-3, rtol=4e-3)
    with FakeTensorMode():
        on_gpu = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in operands]
        program = torch.export.export(make_fx(model)(*on_gpu), tuple(on_gpu))
    compiled = mlirpipe.compile(program, target="sm_80", fallback=False)
    assert "map_attention" in compiled.kernels[0].schedule
