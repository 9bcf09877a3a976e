"""Runs models for Arm: as libraries for C, linked by the cross compiler, under qemu."""

import shutil
from pathlib import Path

import pytest
from serving.test_c_library import Program

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
CPUS = {"armv8.2-a": "neoverse-n1", "armv8.6-a": "max,sve=off,sme=off,pauth=off"}
"""qemu's N1 has neither i8mm nor bf16, so code that strays above its level is a crash."""
needs_qemu = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which(CROSS_COMPILER)),
    reason="needs qemu-user and the cross compiler for AArch64",
)
_FENCES = [
    Path(__file__).with_name("fences.c"),
    "-Wl,--wrap=malloc,--wrap=aligned_alloc,--wrap=free",
]


def qemu(target):
    return ["qemu-aarch64", "-cpu", CPUS[target]]


def linked(compiled, folder, fences=_FENCES, **options):
    return Program(compiled, folder, flags=["-static", *fences], compiler=CROSS_COMPILER, **options)


def results_of(compiled, target, calls, folder, outputs=1):
    """The outputs of each call, whose tensors all end at fences."""
    results = linked(compiled, folder).run(calls, outputs, prefix=qemu(target))
    assert all(isinstance(each, list) for each in results), results
    return [each[:outputs] for each in results]
