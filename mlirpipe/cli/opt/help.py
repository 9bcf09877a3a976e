"""`--help`, `--list-passes`, and the pass reference in the docs, all made from the registry."""

import inspect
import textwrap
from importlib.metadata import version

import mlirpipe
import mlirpipe.api.workbench
from mlirpipe.cli.opt.flags import OPTIONS
from mlirpipe.pipeline.options import REQUIRED, Option, spell
from mlirpipe.pipeline.registry import PassInfo, all_passes, upstream_names
from mlirpipe.schedule.transform_ops import TransformOp, transform_ops

_NAME_WIDTH = 48
_REFERENCE_INTRODUCTION = """\
# Passes

mlirpipe's own passes, for [`mlirpipe-opt`](opt.md) and `Pipeline.parse`. `mlirpipe-opt
--list-passes` also names those of MLIR and Torch-MLIR. This page is made from the passes'
docstrings by `python -m mlirpipe.cli.opt.help > docs/passes.md`.
"""
_OPS_INTRODUCTION = """\
# Transform ops

The `mlirpipe` dialect adds these to upstream's. A handle is a value of a schedule that stands for
some ops of the payload. Each op here takes one handle, and its options as attributes. Options that
are listed in `knobs` come from the further operands, which are params:

```mlir
"mlirpipe.vectorize"(%tile, %unroll) {lanes = 8, knobs = ["unroll"]}
  : (!transform.any_op, !transform.param<i64>) -> ()
```

In a Python schedule, `s.apply("vectorize", tile, lanes=8, unroll=knob)` writes the same.

A handle is stale once its ops have been rewritten, and using it is an error at that line.

| Op | It takes | That handle | Its result, which is optional |
|---|---|---|---|
| `vectorize` | a tile | is consumed | the ops that take the tile's place |
| `stage_operands` | a matmul's tile | stays valid, as do all others | the same op |
| `multiply_tiles` | a matmul's tile | is consumed | the new loop along K |
| `multiply_by_warpgroups` | a matmul's tile | is consumed | none |
| `pipeline`, `sum_in_blocks` | the loop along K | is consumed | the new loop |
| `store_tile`, `reduce_rows`, `transpose_tile` | the blocks' loop | is consumed | the new loop |
| `expect` | any op | stays valid, as do all others | the same ops |
| `only_in` | a module, or any ops | stays valid, as do all others | those that it selects |
| `split_work`, `flush_denormals` | a kernel | stays valid, as do all others | the same kernel |
| the others | a kernel | is consumed if the op has a result | the kernel, to match in again |

The ops of the last row make the handles to the ops inside the kernel stale.
[`transform_op`](index-ir.md#transform-ops-of-your-own) defines an op of your own.
"""


def version_text() -> str:
    return f"mlirpipe-opt {mlirpipe.__version__}\n  Torch-MLIR {version('torch-mlir')}\n"


def help_text() -> str:
    lines = ["USAGE: mlirpipe-opt [options] [passes] [input file]", "", "Options:"]
    for option in OPTIONS.values():
        dashes = "-" if len(option.key) == 1 else "--"
        lines.append(_row(f"  {dashes}{_usage(option)}", option.help))
    lines += ["", *_python_passes(), "", "--list-passes adds the passes of MLIR and Torch-MLIR."]
    return "\n".join(lines) + "\n"


def pass_list() -> str:
    upstream = (f"  --{name}" for name in upstream_names())
    return "\n".join([*_python_passes(), "", "MLIR and Torch-MLIR passes:", *upstream]) + "\n"


def reference() -> str:
    """The text of docs/passes.md."""
    sections = [_section(info) for info in all_passes() if info.is_builtin]
    known = (op for _, op in sorted(transform_ops().items()))
    ops = [_op_section(op) for op in known if op.function.__module__.startswith("mlirpipe.")]
    return "\n".join([_REFERENCE_INTRODUCTION, *sections, _OPS_INTRODUCTION, *ops])


def _python_passes() -> list[str]:
    lines = ["Python passes:"]
    for info in all_passes():
        lines.append(_row(f"  --{info.name}", info.summary))
        for option in info.options.values():
            details = f"{option.help} ({_default(option)})".lstrip()
            lines.append(_row(f"      {_usage(option)}", details))
    return lines


def _usage(option: Option) -> str:
    if option.type is bool:
        return option.key
    return f"{option.key}=<{option.type_name.replace(' or ', '|')}>"


def _default(option: Option) -> str:
    if option.default is REQUIRED:
        return "required"
    return f"default: {spell(option.default) or 'none'}"


def _row(name: str, text: str) -> str:
    wrapped = f"\n{'':{_NAME_WIDTH + 3}}".join(textwrap.wrap(text, 68))
    return f"{name:{_NAME_WIDTH}} - {wrapped}" if text else name


def _section(info: PassInfo) -> str:
    lines = [f"## `--{info.name}`", "", info.help, ""]
    if info.anchor not in (None, "builtin.module"):
        lines += [f"Runs on each `{info.anchor}`.", ""]
    if info.options:
        lines += ["| Option | Type | Default | Meaning |", "|---|---|---|---|"]
        for option in info.options.values():
            default = _default(option).removeprefix("default: ")
            lines.append(f"| `{option.key}` | {option.type_name} | {default} | {option.help} |")
        lines.append("")
    return "\n".join(lines)


def _op_section(op: TransformOp) -> str:
    _, *parameters = inspect.signature(op.function).parameters.values()
    spelled = ", ".join(f"`{each}`" for each in parameters).replace("collections.abc.", "")
    options = f"Options: {spelled}.\n" if parameters else ""
    return "\n".join([f"## `{op.name}`", "", op.help, "", options]).rstrip() + "\n"


if __name__ == "__main__":
    print(reference(), end="")
