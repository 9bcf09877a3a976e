"""Code for AArch64 is right under qemu, and is refused where it cannot run."""

import subprocess
import sys

import pytest
import torch
from eager import assert_near, tensors_in
from serving.test_c_library import Encoder
from torch import nn
from under_qemu import linked, needs_qemu, qemu, results_of

import mlirpipe
from mlirpipe.errors import InputError
from mlirpipe.runtime.cpu import architectures
from mlirpipe.runtime.cpu.native.c_host import Status

on_x86 = pytest.mark.skipif(
    architectures.host_architecture() is not architectures.X86_64, reason="needs an x86 host"
)


def small(target):
    return mlirpipe.compile(nn.ReLU(), (torch.randn(7),), target=target)


@needs_qemu
@pytest.mark.parametrize("target", ["armv8.2-a", pytest.param("armv8.6-a", marks=pytest.mark.slow)])
def test_an_encoder_with_run_time_sizes(target, tmp_path):
    model = Encoder().eval().requires_grad_(False)
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=300)},)
    calls = [(torch.randint(50, shape),) for shape in ((3, 9), (2, 2), (2, 53))]
    compiled = mlirpipe.compile(model, calls[0], dynamic_shapes=sizes, target=target)
    for actual, call in zip(results_of(compiled, target, calls, tmp_path, 3), calls, strict=True):
        expected = tensors_in(model(*call))
        assert_near(actual[:2], expected[:2], 1e-6)
        assert_near(actual[2:], expected[2:], 1e-4)


@needs_qemu
def test_a_library_refuses_a_lower_level(tmp_path):
    done = linked(small("armv8.6-a"), tmp_path).start([], prefix=qemu("armv8.2-a"))
    assert done.returncode == Status.WRONG_CPU and "i8mm, bf16" in done.stderr


@on_x86
def test_another_architecture_is_refused_by_name(tmp_path):
    compiled, path = small("armv8.2-a"), tmp_path / "arm.mlp"
    compiled.save(path, also_for="armv8.6-a")
    with pytest.raises(InputError, match=r"arm\.mlp was built for aarch64, and this is x86_64"):
        mlirpipe.load(path)
    with pytest.raises(InputError, match="built for aarch64, and this is x86_64"):
        compiled(torch.randn(7))
    with pytest.raises(InputError, match="one architecture, and x86-64-v3 is of another"):
        compiled.save(path, also_for="x86-64-v3")


@pytest.mark.parametrize(("system", "machine"), [("Darwin", "arm64"), ("Windows", "AMD64")])
def test_an_unsupported_host_gets_one_sentence(system, machine):
    script = f"import platform as p; p.system, p.machine = lambda: {system!r}, lambda: {machine!r}"
    command = [sys.executable, "-c", script + "; import mlirpipe"]
    complaint = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert complaint.endswith(f"on x86-64 or AArch64, and this is {system} on {machine}\n")
