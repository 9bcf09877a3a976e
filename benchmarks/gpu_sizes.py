"""Sets the benchmark models with run-time sizes beside static ones, by the GPU's estimate.

    python benchmarks/gpu_sizes.py [MODEL ...] [--arch sm_80 sm_90a] [--layers N] [--kernels]

Nothing runs on a GPU, and `gpu_models.py` is what checks the results. The models are in bf16. The
exit status is 1 if one is over 10% slower with `dynamic_shapes=True`.
"""

import sys

import models
import publishing
import torch

import mlirpipe

LIMIT = 1.1


def estimated_kernels(case: models.Case, arch: str, is_dynamic: bool) -> dict:
    """A row of the profile for each kernel."""
    options = {"target": arch, "emulate": True, "fallback": False, "dynamic_shapes": is_dynamic}
    return mlirpipe.compile(case.model, case.args, **options).profile(*case.args).by_kernel()


def in_bfloat16(case: models.Case) -> models.Case:
    args = tuple(arg.bfloat16() if arg.is_floating_point() else arg for arg in case.args)
    return models.Case(case.name, case.model.bfloat16(), args)


def print_kernels(title: str, rows: dict) -> None:
    print(f"  {title}")
    for name, row in rows.items():
        print(
            f"    {name:16} {row.calls:3} calls {row.seconds * 1e6:8.1f} us (estimate)"
            f" {row.counts['instructions']:9} instructions {row.counts['sectors']:9} sectors"
        )


@torch.no_grad()
def main() -> int:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("models", nargs="*", default=models.NAMES)
    parser.add_argument("--arch", nargs="+", default=["sm_80", "sm_90a"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layers", type=int, help="a shallower version")
    parser.add_argument("--kernels", action="store_true", help="a line for each kernel")
    flags = parser.parse_args()
    header = ["Model", "Target", "Static, us", "Run-time sizes, us", "Ratio"]
    table, failed = publishing.Table("gpu-sizes", header, is_timed=False), False
    for name in flags.models:
        case = in_bfloat16(models.build(name, flags.batch, flags.layers))
        for arch in flags.arch:
            profiles = [estimated_kernels(case, arch, is_dynamic) for is_dynamic in (False, True)]
            static, dynamic = (sum(row.seconds for row in rows.values()) for rows in profiles)
            times = f"{static * 1e6:,.0f}", f"{dynamic * 1e6:,.0f}"
            table.add([case.name, arch, *times, f"{dynamic / static:.2f}"])
            failed |= dynamic > LIMIT * static
            if flags.kernels:
                print_kernels("static", profiles[0])
                print_kernels("run-time sizes", profiles[1])
    return failed


if __name__ == "__main__":
    sys.exit(main())
