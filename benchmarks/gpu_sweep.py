"""Counts what operators and fused programs move on a GPU, with static and with run-time sizes.

    python benchmarks/gpu_sweep.py [CASE ...] [--arch sm_80] [--resume]

The cases of `operator_cases.py` run in the emulator in f16, and are checked against eager in f32.
"Bytes" is what all launches read or write, each sector once for a launch, over the bytes of the
inputs, weights and results. "Sectors" is what the warps touch, over the least that their accesses
need. The exit status is 1 if a result is wrong, "Bytes" is over 1.5, or a contraction of 2^24 flops
or more is off the tensor cores.
"""

import copy
import sys
from dataclasses import asdict, dataclass
from functools import partial

import publishing
import torch
from gpu_models import contraction_flops, kernel_name, run_with_reports
from operator_cases import CASES
from timing import largest_error
from torch.utils._pytree import tree_leaves

import mlirpipe
from mlirpipe.runtime.gpu.emulator import Counts
from mlirpipe.runtime.gpu.specs import SECTOR_BYTES
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.sizes import value_of

BYTES_LIMIT, FAIR_FLOPS, ERROR_LIMIT = 1.5, 1 << 24, 3e-3
NAMES = """
    gelu; silu; glu; tanh; rsqrt; logaddexp; add, transposed; mul, outer; div by a column; where;
    masked_fill; lerp; from uint8; every other column; sum of rows; sum of columns; amax of rows;
    argmax of rows; var of rows; var of columns; logsumexp of rows; max of everything;
    sum of short rows; sum of a middle dim; mean of channels; softmax; softmax of short rows;
    softmax of channels; log_softmax; layer_norm; layer_norm, narrow; rms_norm; group_norm;
    batch_norm; normalize; cosine_similarity; cross_entropy; mse_loss; linear, five rows;
    linear, to ten; matmul; matmul, TN; matmul, few rows; bmm; conv 3x3; conv 1x1;
    conv 7x7, stride 2; conv, depthwise; max_pool2d; global pooling; nearest x2; pixel_shuffle;
    transpose; to channels last; split heads; cat of columns; pad; flip; embedding; gather;
    attention in windows; attention, padded; attention, one query; rotary embedding; add and norm;
    gated silu; squeeze and excite; masked mean
"""


@dataclass
class Outcome:
    error: float
    bytes_ratio: float
    sectors_ratio: float
    flops_off_tensor_cores: int
    """The most of any one kernel."""
    seconds: float

    @property
    def faults(self) -> list[str]:
        found = {
            "wrong": not self.error <= ERROR_LIMIT,
            "bytes": self.bytes_ratio > BYTES_LIMIT,
            "off the tensor cores": self.flops_off_tensor_cores >= FAIR_FLOPS,
        }
        return [fault for fault, is_found in found.items() if is_found]


def converted(model, args, dtype: torch.dtype) -> tuple:
    model = copy.deepcopy(model).to(dtype) if isinstance(model, torch.nn.Module) else model
    return model, tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in args)


@torch.no_grad()
def count(model, args, arch: str, is_dynamic: bool) -> Outcome:
    options = {"target": arch, "emulate": True, "fallback": False, "dynamic_shapes": is_dynamic}
    compiled = mlirpipe.compile(model, args, **options)
    actual, steps = run_with_reports(compiled, args)
    exact_model, exact_args = converted(model, args, torch.float32)
    weights = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
    least = sum(tensor.nbytes for tensor in (*args, *weights, *tree_leaves(actual)))
    counts = sum((step.counts for step in steps), Counts())
    flops = {kernel.name: contraction_flops(kernel) for kernel in compiled.kernels}
    sizes = sizes_for(compiled._first.program, args) or ()
    off = [
        value_of(flops[kernel_name(report)], [value_of(size, sizes) for size in report.step.sizes])
        for report in steps
        if not report.counts.mma_instructions
    ]
    return Outcome(
        largest_error(tree_leaves(actual), tree_leaves(exact_model(*exact_args))),
        counts.footprint_sectors * SECTOR_BYTES / least,
        counts.sectors / counts.minimum_sectors,
        max(off, default=0),
        sum(step.estimated_seconds for step in steps),
    )


def count_case(name: str, arch: str, is_dynamic: bool) -> dict:
    torch.manual_seed(0)
    model, *args = CASES[name]()
    return asdict(count(*converted(model, args, torch.float16), arch, is_dynamic))


def main() -> int:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("cases", nargs="*", default=[name.strip() for name in NAMES.split(";")])
    parser.add_argument("--arch", default="sm_80")
    parser.add_argument("--resume", action="store_true", help="keep the results of earlier runs")
    flags = parser.parse_args()
    columns = [
        f"{what}, static / run-time sizes" for what in ("Bytes", "Sectors", "Estimate in us")
    ]
    table, failed = publishing.Table("gpu-sweep", ["Case", *columns, "Faults"], False), False
    kept = publishing.Kept(f"gpu-sweep-{flags.arch}", flags.resume)
    for name in flags.cases:
        pair = [
            Outcome(**kept.result(f"{name}, {kind}", partial(count_case, name, flags.arch, varies)))
            for kind, varies in (("static", False), ("run-time sizes", True))
        ]
        faults = dict.fromkeys(fault for outcome in pair for fault in outcome.faults)
        figures = [(each.bytes_ratio, each.sectors_ratio, each.seconds * 1e6) for each in pair]
        cells = [f"{static:.2f} / {dynamic:.2f}" for static, dynamic in zip(*figures, strict=True)]
        table.add([name, *cells, ", ".join(faults)])
        failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
