"""`--help`, `--list-passes`, `--describe` and docs/passes.md, all made from the registry."""

import inspect
import textwrap
from collections.abc import Iterable
from importlib.metadata import version

import mlirpipe
import mlirpipe.api.workbench
from mlirpipe.cli.opt.flags import OPTIONS
from mlirpipe.errors import InputError
from mlirpipe.pipeline.options import REQUIRED, Option, spell
from mlirpipe.pipeline.registry import PassInfo, all_passes, suggestion, upstream_names
from mlirpipe.schedule.transform_ops import TransformOp, transform_ops

_NAME_WIDTH = 48
_REFERENCE_INTRODUCTION = """\
# Passes

mlirpipe's own passes, for [`mlirpipe-opt`](opt.md) and `Pipeline.parse`, with their options in
brackets. **`mlirpipe-opt --describe NAME`** explains a pass or a transform op in full, with its
options' types and defaults. `python -m mlirpipe.cli.opt.help > docs/passes.md` makes this page.
"""
_OPS_INTRODUCTION = """\
## Transform ops

The `mlirpipe` dialect adds these to upstream's. A handle is a value of a schedule that stands for
some ops of the payload. Each op here takes one handle, and its options as attributes. Options that
are listed in `knobs` come from the further operands, which are params:

```mlir
"mlirpipe.vectorize"(%tile, %unroll) {lanes = 8, knobs = ["unroll"]}
  : (!transform.any_op, !transform.param<i64>) -> ()
```

In a Python schedule, `s.apply("vectorize", tile, lanes=8, unroll=knob)` writes the same.
You can [define your own](index-ir.md#transform-ops-of-your-own).
"""
_HANDLES = """\
### Handles

A handle is stale once its ops have been rewritten, and using it is an error at that line.

| Op | It takes | That handle | Its result, which is optional |
|---|---|---|---|
| `vectorize` | a tile | is consumed | the ops that take the tile's place |
| `stage_operands` | a matmul's tile | stays valid | the same op |
| `multiply_tiles` | a matmul's tile | is consumed | the new loop along K |
| `multiply_by_warpgroups` | a matmul's tile | is consumed | none |
| `pipeline`, `sum_in_blocks` | the loop along K | is consumed | the new loop |
| `store_tile`, `reduce_rows`, `transpose_tile` | the blocks' loop | is consumed | the new loop |
| `expect` | any op | stays valid | the same ops |
| `only_in` | a module, or any ops | stays valid | those that it selects |
| `split_work`, `flush_denormals` | a kernel | stays valid | the same kernel |
| the others | a kernel | is consumed if the op has a result | the kernel, to match in again |

The ops of the last row make the handles to the ops inside the kernel stale. Where the handle
stays valid, so do all others.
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


def description(name: str) -> str:
    """The whole docstring and the options of a Python pass or a transform op."""
    known = {each.name: _describe_pass(each) for each in all_passes()}
    known |= {op.name: _describe_op(op) for op in transform_ops().values()}
    for full_name in (name, f"mlirpipe.{name}"):
        if full_name in known:
            return "\n\n".join(filter(None, [full_name, *known[full_name]])) + "\n"
    raise InputError(f"'{name}' is no Python pass or transform op{suggestion(name, known)}")


def reference() -> str:
    """The text of docs/passes.md."""
    passes = [
        _entry(info.name, info.summary, info.options) for info in all_passes() if info.is_builtin
    ]
    ops = [
        _entry(name.removeprefix("mlirpipe."), op.help, [each.name for each in _options_of(op)])
        for name, op in sorted(transform_ops().items())
        if op.function.__module__.startswith("mlirpipe.")
    ]
    parts = _REFERENCE_INTRODUCTION, "".join(passes), _OPS_INTRODUCTION, "".join(ops), _HANDLES
    return "\n".join(parts)


def _python_passes() -> list[str]:
    lines = ["Python passes:"]
    for info in all_passes():
        lines += [_row(f"  --{info.name}", info.summary), *_option_rows(info)]
    return lines


def _option_rows(info: PassInfo) -> list[str]:
    return [
        _row(f"      {_usage(option)}", f"{option.help} ({_default(option)})".lstrip())
        for option in info.options.values()
    ]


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


def _describe_pass(info: PassInfo) -> list[str]:
    anchor = "" if info.anchor in (None, "builtin.module") else f"Runs on each `{info.anchor}`."
    return [info.help, anchor, "\n".join(_option_rows(info))]


def _describe_op(op: TransformOp) -> list[str]:
    options = "\n".join(f"      {each}" for each in _options_of(op))
    return [op.help, options.replace("collections.abc.", "")]


def _options_of(op: TransformOp) -> list[inspect.Parameter]:
    """The first parameter is the payload op."""
    return list(inspect.signature(op.function).parameters.values())[1:]


def _entry(name: str, help: str, options: Iterable[str]) -> str:
    summary = " ".join(help.partition("\n\n")[0].split())
    listed = ", ".join(f"`{each}`" for each in options)
    return f"- **`{name}`**{f' ({listed})' if listed else ''}: {summary}\n"


if __name__ == "__main__":
    print(reference(), end="")
