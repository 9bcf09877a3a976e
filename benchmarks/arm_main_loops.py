"""How near the inner loops of Arm's kernels come to the peak, by llvm-mca's models of two cores.

It needs no Arm machine, only `llvm-mca` of LLVM 19 or later. The models count no cache misses.
"""

import re
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple

import publishing
import recipes
import torch
from torch.nn import functional as F

import mlirpipe

CORES = {"armv8.2-a": "neoverse-n1", "armv8.6-a": "neoverse-v1"}
PRODUCTS = {"fmla": 4, "sdot": 16, "usdot": 16, "sudot": 16, "bfdot": 8}
PRODUCTS |= {"smmla": 32, "usmmla": 32, "bfmmla": 16}
PEAKS = {"neoverse-n1": {"f32": 8, "bf16": 8, "int8": 32}}
PEAKS |= {"neoverse-v1": {"f32": 16, "bf16": 64, "int8": 128}}
"""Products a cycle. N1 has no instruction for bf16, which it multiplies in f32."""
_ITERATIONS = 100
Example = tuple[Callable[..., torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    name: str
    peak: str
    bar: int
    build: Callable[[], Example]
    quantize: str | None = None


def linear() -> Example:
    return torch.nn.Linear(512, 512, bias=False), torch.randn(120, 512)


def convolution() -> Example:
    image = torch.randn(1, 128, 61, 61).contiguous(memory_format=torch.channels_last)
    return torch.nn.Conv2d(128, 128, 3, stride=2, bias=False), image


def attention() -> Example:
    return lambda x: F.scaled_dot_product_attention(*x), torch.randn(3, 1, 2, 384, 64)


def by_torchao() -> Example:
    layer, x = linear()
    return recipes.quantized(torch.nn.Sequential(layer), "int8"), x


class OfBytes(torch.nn.Module):
    """A layer as PT2E leaves it: one scale for its inputs, and one for each channel's weights."""

    def __init__(self, layer: torch.nn.Module, bits: int) -> None:
        super().__init__()
        shape, limit = layer.weight.shape, 2 ** (bits - 1)
        self.register_buffer("codes", torch.randint(-limit, limit, shape, dtype=torch.int8))
        self.register_buffer("scales", torch.rand(shape[0], *[1] * (len(shape) - 1)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, weight = x.float() * 0.125, self.codes.float() * self.scales
        return F.linear(x, weight) if x.dim() == 2 else F.conv2d(x, weight, stride=2)


def of_bytes(build: Callable[[], Example], bits: int) -> Callable[[], Example]:
    def built() -> Example:
        layer, x = build()
        return OfBytes(layer, bits), x.to(torch.uint8)

    return built


CASES = [
    Case("f32 matmul", "f32", 90, linear),
    Case("f32 convolution", "f32", 90, convolution),
    Case("f32 attention", "f32", 75, attention),
    Case("bf16 matmul", "bf16", 85, linear, "bf16"),
    Case("bf16 convolution", "bf16", 85, convolution, "bf16"),
    Case("bf16 attention", "bf16", 75, attention, "bf16"),
    Case("int8 matmul, scales by channel", "int8", 85, of_bytes(linear, 8)),
    Case("int8 convolution, scales by channel", "int8", 85, of_bytes(convolution, 8)),
    Case("int4 matmul, scales by channel", "int8", 60, of_bytes(linear, 4)),
    Case("matmul, torchao's int8", "int8", 85, by_torchao),
    Case('matmul, `quantize="int8-coarse"`', "int8", 85, linear, "int8-coarse"),
    Case('matmul, `quantize="int8"`', "int8", 85, linear, "int8"),
    Case('matmul, `quantize="int4"`', "int8", 60, linear, "int4"),
]


def innermost_loops(assembly: str) -> Iterator[list[str]]:
    """Each block that jumps back to its own start, as its instructions."""
    for label, text in re.findall(r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*)", assembly, re.M):
        lines = [line.strip() for line in text.splitlines() if re.match(r"\s+[a-z]", line)]
        if ends := [n for n, line in enumerate(lines) if line.endswith(label)]:
            yield lines[: ends[0] + 1]


def products_in(loop: list[str]) -> int:
    """Beside dot instructions, an FMA only applies a scale. So it does in a loop with `exp`."""
    names = [line.split()[0] for line in loop]
    dots = sum(PRODUCTS.get(name, 0) for name in names if name != "fmla")
    return dots or PRODUCTS["fmla"] * names.count("fmla") * (
        "shl" not in names or "fmin" not in names
    )


def cycles_of(loop: list[str], core: str, mca: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / _ITERATIONS


def main_loops(case: Case, target: str) -> list[list[str]]:
    """Those with the most products. Attention has one for the scores and one for the values."""
    model, x = case.build()
    compiled = mlirpipe.compile(model, (x,), target=target, quantize=case.quantize, fallback=False)
    loops = [loop for kernel in compiled.kernels for loop in innermost_loops(kernel.ir("asm"))]
    most = max(map(products_in, loops))
    return [loop for loop in loops if products_in(loop) == most]


def measured(case: Case, target: str, mca: str) -> str:
    core, loops = CORES[target], main_loops(case, target)
    rate = min(products_in(loop) / cycles_of(loop, core, mca) for loop in loops)
    spills = max(sum(bool(re.search(r"\b[qd]\d+, \[sp", line)) for line in loop) for loop in loops)
    percent = int(100 * rate / PEAKS[core][case.peak])  # Rounded down, so as to flatter no aim.
    return f"{percent}%" + f", {spills} spills and reloads" * bool(spills)


def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="the command of llvm-mca")
    arguments = parser.parse_args()
    header = ["Inner loop", "Aim", "Neoverse N1, `armv8.2-a`", "Neoverse V1, `armv8.6-a`"]
    table = publishing.Table("arm", header, is_timed=False)
    for case in CASES:
        table.add([case.name, f"{case.bar}%", *(measured(case, t, arguments.mca) for t in CORES)])
    if arguments.publish:
        table.publish()


if __name__ == "__main__":
    main()
