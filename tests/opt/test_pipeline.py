import enum
import pickle
import shlex
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_mlir import ir
from torch_mlir.dialects import arith

import mlirpipe
from mlirpipe import Pipeline, register_pass
from mlirpipe.cli.opt.driver import run
from mlirpipe.errors import InputError
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.passes.patterns import apply_patterns, pattern

SOURCE = """\
func.func @f(%x: f32) -> f32 {
  %0 = math.absf %x : f32 loc("block.0"("aten.abs"("model.py":7:1)))
  %1 = math.absf %x : f32
  %2 = arith.addf %0, %1 : f32
  return %2 : f32
}
"""
SCHEDULE = """\
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %ops = transform.structured.match ops{["math.absf"]} in %root
      : (!transform.any_op) -> !transform.any_op
    transform.annotate %ops "seen" : !transform.any_op
    transform.yield
  }
}
"""
FAILING_SCHEDULE = SCHEDULE.replace(
    'transform.annotate %ops "seen" : !transform.any_op',
    "%0 = transform.split_handle %ops : (!transform.any_op) -> !transform.any_op",
)


class Layout(enum.Enum):
    ROW_MAJOR = 0
    TILED = 1


@register_pass
@dataclass(frozen=True)
class TakeOptions:
    flag: bool = False
    count: int = 1
    ratio: float = 0.5
    label: str | None = None
    tile_sizes: tuple[int, ...] = (4,)
    words: tuple[str, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()
    mode: Literal["fast", "exact"] = "fast"
    layout: Layout = Layout.ROW_MAJOR

    def __post_init__(self):
        if self.count == 13:
            raise ValueError("13 is unlucky")

    def run(self, module):
        pass


@register_pass
def rename_functions(module, *, name: str, suffix="_1"):
    for function in walk(module, "func.func"):
        function.attributes["sym_name"] = ir.StringAttr.get(name + suffix)


@register_pass("look-up-nothing", anchor="builtin.module")
def look_up(module):
    return {}["nothing"]


def parse(text=SOURCE):
    return ir.Module.parse(text, new_context())


def test_runs_every_kind_of_stage_in_order_and_in_place():
    module, counts = parse(), []

    def count(root):
        counts.append(len(walk(root, "math.absf")))

    pipeline = Pipeline(count, "func.func(cse)", [count, SCHEDULE], "rename-functions{name=g}")
    assert pipeline.run(module) is module
    assert counts == [2, 1]
    assert "{seen}" in str(module)
    assert "@g_1" in str(module)


def test_text_and_pickle_round_trip():
    pipeline = Pipeline(
        TakeOptions(count=2),
        "canonicalize{max-iterations=2},builtin.module(any(cse,rename-functions{name='a b'}))",
        parse(SCHEDULE),
    )
    assert Pipeline.parse(str(pipeline)) == pipeline == pickle.loads(pickle.dumps(pipeline))
    assert str(pipeline).startswith("builtin.module(take-options{count=2},canonicalize{max-it")
    assert pipeline != pipeline.replace(0, TakeOptions(count=3))
    assert len({pipeline, Pipeline.parse(str(pipeline))}) == 1


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        TakeOptions,
        flag=st.booleans(),
        count=st.integers(max_value=12),
        ratio=st.floats(allow_nan=False),
        label=st.none() | st.just("none") | st.text("{}()\"'\\ ,=\né"),
        tile_sizes=st.lists(st.integers()).map(tuple),
        words=st.lists(st.text("a, {}\"'")).map(tuple),
        pairs=st.lists(st.tuples(st.integers(), st.integers())).map(tuple),
        mode=st.sampled_from(["fast", "exact"]),
        layout=st.sampled_from(Layout),
    )
)
def test_any_options_round_trip(instance):
    assert Pipeline.parse(str(Pipeline(instance))).stages == (instance,)


def test_partial_sets_the_options_of_a_function():
    assert Pipeline(partial(rename_functions, name="g")) == Pipeline("rename-functions{name=g}")


def test_options_as_mlir_spells_them():
    (stage,) = Pipeline.parse("take-options{flag tile-sizes={1,2} label={a b} layout=tiled}")
    assert stage == TakeOptions(flag=True, tile_sizes=(1, 2), label="a b", layout=Layout.TILED)


def test_editing_leaves_the_original_alone():
    original = Pipeline("cse,canonicalize,inline")
    edited = (
        original.insert_before("cse", TakeOptions)
        .insert_after("canonicalize", "sccp", "symbol-dce")
        .replace("inline", "mem2reg")
        .remove("cse")
        .append("sroa")
    )
    names = ["take-options", "canonicalize", "sccp", "symbol-dce", "mem2reg", "sroa"]
    assert [stage.name for stage in edited.stages] == names
    assert original == "cse" + original[1:2] + Pipeline("inline")
    assert "cse" in original
    assert "cse" not in edited
    assert edited["take-options"] == TakeOptions()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        ("take-option", "unknown pass 'take-option'; did you mean 'take-options'?"),
        ("take-options{tile_sizes=1}", "no option 'tile_sizes'; did you mean 'tile-sizes'?"),
        ("take-options{count=1.5}", "option 'count' of pass 'take-options' takes int, but got"),
        ("take-options{mode=slow}", "takes fast or exact, but got 'slow'"),
        ("take-options{count=13}", "pass 'take-options': 13 is unlucky"),
        ("rename-functions", "pass 'rename-functions' needs the option 'name'"),
        ("cse{x=1}", "invalid options in 'cse{x=1}'; the pass has: none"),
        ("canonicalize(top-down)", "'canonicalize' is not the name of an op; options go in braces"),
        ("cse canonicalize", "expected a pass or 'op(passes)'"),
        ("func.func(cse", "missing ')'"),
        ("cse}", "unbalanced '}'"),
        ("cse{a='}", "unclosed '"),
        ("any(" * 5000, "nested more than 32 deep"),
        ("mlirpipe-apply-schedule", "give the schedule as either 'file' or 'text'"),
        (lambda: Pipeline(3), "3 is not a pass"),
        (lambda: Pipeline(rename_functions), "pass 'rename-functions' needs the option 'name'"),
        (lambda: Pipeline("cse").remove("inline"), "no stage 'inline'; it has: cse"),
        (lambda: Pipeline("cse").remove(1), "has 1 stages, so none at position 1"),
        (lambda: Pipeline("cse").run(SOURCE), "runs on an ir.Module, not on str"),
        (
            lambda: Pipeline("func.func(gpu-kernel-outlining)").run(parse()),
            "did you intend to nest?",
        ),
        (lambda: Pipeline("func.func(look-up-nothing)").run(parse()), "not inside 'func.func'"),
        (lambda: Pipeline("module {}").run(parse()), "no named sequence '@__transform_main'"),
        (lambda: Pipeline("mlirpipe-apply-schedule{file=no}").run(parse()), "cannot read the sch"),
        (lambda: register_pass("a b")(look_up), "'a b' cannot name a pass"),
        (lambda: register_pass("cse")(look_up), "taken by an upstream pass"),
        (lambda: register_pass("mlirpipe-count-flops")(look_up), "one of mlirpipe's own"),
        (lambda: register_pass("idle")(Layout), "needs a method run(self, op) or pipeline(self)"),
        (lambda: register_pass("idle")(lambda: None), "must take the op to work on"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input(make, message):
    with pytest.raises(InputError) as caught:
        Pipeline.parse(make) if isinstance(make, str) else make()
    assert message in str(caught.value)


def test_exception_keeps_its_traceback_and_names_the_pass():
    with pytest.raises(mlirpipe.Error, match="'look-up-nothing' raised KeyError") as caught:
        Pipeline("cse", look_up).run(parse())
    assert isinstance(caught.value.__cause__, KeyError)
    assert (
        pytest.ExceptionInfo.from_exception(caught.value.__cause__).traceback[-1].name == "look_up"
    )
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_emitted_error_fails_the_pass_and_names_the_scope():
    def refuse(module):
        walk(module, "math.absf")[0].location.emit_error("not this one")

    with pytest.raises(PassError, match=r"not this one \(aten.abs in block.0 at model.py:7\)"):
        Pipeline(refuse).run(parse())


def test_failed_schedule_points_into_the_schedule():
    with pytest.raises(PassError, match=r"expected to contain 1 payloads.*<schedule>:5"):
        Pipeline(FAILING_SCHEDULE).run(parse())


@pytest.mark.parametrize(
    "stage", [look_up, FAILING_SCHEDULE, "transform-interpreter"], ids=range(3)
)
def test_reproducer_repeats_the_failure(stage, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(PassError) as caught:
        Pipeline("symbol-dce", stage).run(parse(), remake_input=parse)
    error = caught.value
    assert str(error).endswith(error.command)
    assert Path(error.reproducer).read_text().count("math.absf") == 2
    program, *arguments = shlex.split(error.command)
    assert (program, run(arguments)) == ("mlirpipe-opt", 1)
    assert error.message in capfd.readouterr().err
    assert (sys.modules[__name__].__file__ in error.command) == (stage is look_up)


def test_reproducer_that_cannot_be_written_does_not_hide_the_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(PassError, match="No reproducer could be written"):
        Pipeline(look_up).run(parse(), remake_input=parse)


@pattern("math.absf")
def abs_to_negation(op):
    return arith.NegFOp(op.operand)


@pattern("arith.addf")
def add_to_multiply(op):
    return arith.mulf(op.lhs, op.rhs)


def test_patterns_rewrite_together_and_keep_locations():
    module = parse()
    apply_patterns(module, abs_to_negation, add_to_multiply)
    assert not walk(module, "math.absf", "arith.addf")
    assert "block.0" in str(walk(module, "arith.negf")[0].location)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("math.absf", lambda op: 1 // 0, "raised ZeroDivisionError"),
        ("math.absf", lambda op: True, r"must replace the 1 result\(s\) of 'math.absf'"),
        ("math.absf", lambda op: op, "still changed the IR after"),
        ("arith.addf", lambda op: arith.addf(op.rhs, op.lhs), "still changed the IR after"),
        ("math.abs", lambda op: None, "'math.abs', which is not an op"),
    ],
)
def test_faulty_pattern(name, function, message):
    with pytest.raises(PassError, match=message):
        Pipeline(pattern(name)(function)).run(parse())
