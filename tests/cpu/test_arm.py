"""Code for AArch64 is right under qemu, and is refused where it cannot run."""

import random
import subprocess
import sys

import pytest
import test_blocks_of_activations as blocks
import test_narrow_weights as narrow
import torch
from random_kernels import DRAWS, assert_matches, choose_at_random
from torch import nn
from torch.nn import functional as F
from under_qemu import CPUS, linked, needs_qemu, qemu, results_of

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
    compiled.standalone().export_library(tmp_path)
    assert (tmp_path / "model.o").read_bytes()[18] == 183  # ELF's number for AArch64.
    with pytest.raises(InputError, match="one architecture, and x86-64-v3 is of another"):
        compiled.save(path, also_for="x86-64-v3")


@on_x86
def test_a_program_with_no_kernels_is_still_for_its_target(tmp_path):
    compiled = mlirpipe.compile(lambda x: x.view(-1), (torch.randn(2, 3),), target="armv8.2-a")
    assert not compiled.kernels
    compiled.export_library(tmp_path)
    assert (tmp_path / "model.o").read_bytes()[18] == 183
    compiled.save(tmp_path / "view.mlp")
    with pytest.raises(InputError, match="built for aarch64"):
        mlirpipe.load(tmp_path / "view.mlp")


class Accumulating(nn.Module):
    """Its state shares a large page with weights, and its activations need an arena."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(5, 40))
        self.layer = nn.Linear(40, 40).requires_grad_(False)

    def forward(self, x):
        return self.total.add_(self.layer(self.layer(x))) * 2


@needs_qemu
def test_a_library_runs_with_large_pages(tmp_path):
    model, x = Accumulating(), torch.randn(5, 40)
    program = linked(mlirpipe.compile(model, (x,), target="armv8.2-a"), tmp_path)
    expected = [model(x), model(x)]
    for page in ("16384", "65536"):
        results = program.run([(x,), (x,)], 1, prefix=[*qemu("armv8.2-a"), "-p", page])
        torch.testing.assert_close([result[0] for result in results], expected)


@pytest.mark.parametrize(
    "kind",
    ["int4-weights", *(pytest.param(k, marks=pytest.mark.slow) for k in ("int8-weights", "int8"))],
)
def test_a_tied_table_is_held_once_with_matrix_instructions(kind):
    model = nn.Sequential(nn.Embedding(256, 96), nn.Linear(96, 256, bias=False))
    model[1].weight, ids = model[0].weight, torch.randint(256, (2, 5))
    compiled = mlirpipe.compile(model, (ids,), quantize=kind, target="armv8.6-a", fallback=False)
    assert narrow.weight_bytes(compiled) * 8 / (256 * 96) <= int(kind[3]) + 1


@pytest.mark.parametrize(("system", "machine"), [("Darwin", "arm64"), ("Windows", "AMD64")])
def test_an_unsupported_host_gets_one_sentence(system, machine):
    script = f"import platform as p; p.system, p.machine = lambda: {system!r}, lambda: {machine!r}"
    command = [sys.executable, "-c", script + "; import mlirpipe"]
    complaint = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert complaint.endswith(f"on x86-64 or AArch64, and this is {system} on {machine}\n")


FAMILIES = {
    "linear": narrow.linear,
    "convolution": narrow.convolution,
    "embedding": narrow.embedding,
    "linear in blocks": blocks.linear,
    "convolution in blocks": blocks.convolution,
}


@needs_qemu
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", CPUS)
def test_narrow_weights_with_any_knobs(target, family, seed, monkeypatch, tmp_path):
    rng = random.Random(f"arm {target} {family} {seed}")
    choose_at_random(monkeypatch, rng)
    model, *args = FAMILIES[family](rng)
    args = tuple(each.contiguous() for each in args)
    is_dynamic = "convolution" not in family and len(args[0]) > 3 and rng.random() < 0.4
    rows = ({0: torch.export.Dim.AUTO},) * len(args) if is_dynamic else False
    compiled = mlirpipe.compile(model, args, target=target, fallback=False, dynamic_shapes=rows)
    calls = [args, tuple(each[: len(each) // 2 + 1] for each in args)][: 1 + is_dynamic]
    for (actual,), call in zip(results_of(compiled, target, calls, tmp_path), calls, strict=True):
        assert_matches(actual, model, call, limit=4e-6)


@needs_qemu
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 2 * DRAWS))]
)
def test_attention_in_bf16_multiplies_matrices(seed, monkeypatch, tmp_path):
    rng, auto = random.Random(f"arm attention {seed}"), torch.export.Dim.AUTO
    if seed:
        choose_at_random(monkeypatch, rng, block_keys=1)
    queries, keys, depth, width = (rng.randint(17, most) for most in (60, 150, 20, 40))
    depth, is_dynamic, is_causal = 4 * (depth - 15), seed % 2 == 1, seed % 3 != 1

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=is_causal)

    def operands(keys):
        shapes = (queries, depth), (keys, depth), (keys, width)
        return tuple(torch.randn(1, 2, *shape).bfloat16() for shape in shapes)

    calls = list(map(operands, (keys, 98, 3) if is_dynamic else (keys,)))
    sizes = ((None, {2: auto}, {2: auto}),) if is_dynamic else False
    compiled = mlirpipe.compile(attend, calls[0], target="armv8.6-a", dynamic_shapes=sizes)
    results = results_of(compiled, "armv8.6-a", calls, tmp_path)
    for (actual,), call in zip(results, calls, strict=True):
        exact = attend(*(each.double() for each in call))
        assert (actual - exact).norm() < 3e-3 * exact.norm()
    assert "bfmmla" in instructions_in(tmp_path)


@needs_qemu
@pytest.mark.slow
def test_an_image_in_bf16_is_widened_once_without_a_dot_instruction(tmp_path):
    model, x = nn.Conv2d(5, 130, 3, 2, 1), torch.randn(1, 5, 11, 13).bfloat16().float()
    model.weight.data = model.weight.data.bfloat16().float()
    compiled = mlirpipe.compile(model, (x,), target="armv8.2-a", quantize="bf16", fallback=False)
    ((actual,),) = results_of(compiled, "armv8.2-a", [(x,)], tmp_path)
    assert_matches(actual, model, (x,))
    assert any("pack_inputs" in kernel.schedule for kernel in compiled.kernels)


@needs_qemu
@pytest.mark.slow
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 32), (8, 128)])
@pytest.mark.parametrize("target", CPUS)
def test_a_row_of_scaled_blocks_is_the_same_among_any_rows(target, bits, block, tmp_path):
    w, x = narrow.codes(150, 70 * block, bits=bits), narrow.codes(27, 70 * block)
    w[0], w[1], x[0], x[1] = w.min(), w.max(), -128, 127

    def forward(m, x, factors):
        return F.linear(blocks.scaled(x, factors), blocks.scaled(m.w, m.s))

    model, args = narrow.module(forward, w=w, s=narrow.scales(150, 70)), (x, narrow.scales(27, 70))
    rows = ({0: torch.export.Dim.AUTO},) * 2
    compiled = mlirpipe.compile(model, args, target=target, fallback=False, dynamic_shapes=rows)
    calls = [tuple(each[:n] for each in args) for n in (27, 19, 8, 5, 4, 3, 2, 1)]
    (whole,), *others = results_of(compiled, target, calls, tmp_path)
    assert_matches(whole, model, args, limit=4e-6)
    assert all(torch.equal(part, whole[: len(part)]) for (part,) in others)


def instructions_in(folder):
    command = ["aarch64-linux-gnu-objdump", "-d", folder / "model.o"]
    return set(subprocess.check_output(command, text=True).split())


class Dots(nn.Module):
    """Each form of dot instruction, with an odd row and ragged columns. Every sum is exact."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bytes", narrow.codes(22, 64))
        self.register_buffer("nibbles", narrow.codes(22, 64, bits=4))
        self.register_buffer("halves", narrow.codes(22, 64, bits=4).bfloat16())

    def forward(self, unsigned, signed, factors):
        in_blocks, small = blocks.scaled(signed, factors), (signed // 64).bfloat16()
        sums = [
            x @ w.float().T
            for x in (unsigned.float(), in_blocks)
            for w in (self.bytes, self.nibbles)
        ]
        return *sums, (small @ self.halves.T).float()


@needs_qemu
@pytest.mark.parametrize(
    ("target", "instructions"),
    [("armv8.2-a", ["sdot"]), ("armv8.6-a", ["usmmla", "smmla", "bfmmla", "sudot", "bfdot"])],
)
def test_each_dot_instruction_is_exact(target, instructions, tmp_path):
    model, factors = Dots(), torch.randint(1, 3, (7, 2)).float()
    args = narrow.codes(7, 64, dtype=torch.uint8), narrow.codes(7, 64), factors
    for values in (args[1], model.bytes, model.nibbles):  # The sums at both ends of their range.
        values[0], values[1] = values.min(), values.max()
    compiled = mlirpipe.compile(model, args, target=target, fallback=False)
    (actual,) = results_of(compiled, target, [args], tmp_path, 5)
    torch.testing.assert_close(actual, model(*args), rtol=0, atol=0)
    assert set(instructions) <= instructions_in(tmp_path)


@needs_qemu
@pytest.mark.slow
def test_math_functions_and_casts_keep_special_values(tmp_path):
    names = "exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid erf floor round sign relu atan"
    special = [
        0.0,
        -0.0,
        1e-40,
        0.5,
        2.5,
        88.0,
        -104.0,
        7e4,
        3e38,
        torch.inf,
        -torch.inf,
        torch.nan,
    ]
    x = torch.cat([torch.tensor(special), torch.randn(39) * 5])

    def model(x):
        casts = x.half().float(), x.bfloat16().float(), x.double().half().float()
        return *(getattr(torch, name)(x) for name in names.split()), *casts, x.amax(), x.argmax()

    compiled = mlirpipe.compile(model, (x,), target="armv8.2-a", fallback=False)
    (actual,) = results_of(compiled, "armv8.2-a", [(x,)], tmp_path, len(model(x)))
    torch.testing.assert_close(actual, model(x), equal_nan=True, rtol=2e-6, atol=1e-7)
