"""A selection by scope reaches its own layers and no others, though equal layers share kernels."""

import functools
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from eager import assert_near, check
from torch import nn
from torch_mlir import ir
from torch_mlir.dialects import arith

import mlirpipe
from mlirpipe.compiler import subgraph_compiler
from mlirpipe.compiler.building import KernelBuilder
from mlirpipe.errors import InputError
from mlirpipe.index_ir import functions, selection
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.mlir.locations import origin_of
from mlirpipe.passes.patterns import pattern
from mlirpipe.passes.scopes import is_in

SCHEDULE = "mlirpipe-cpu-schedule"


def in_tiles(s, rows=2):
    s.vectorize(s.tile_parallel(s.stage(), [rows, 16])[0], lanes=8)
    s.clean_up()


@mlirpipe.register_schedule
def tile_in_scopes(s, patterns: tuple[str, ...] = ()):
    s.only_if(s.kind == "matmul")
    s.only_in(*patterns)
    in_tiles(s)


@mlirpipe.register_schedule
def tile_by_depth(s):
    in_tiles(s, 1 + int(s.scopes[0]) % 2)


@mlirpipe.register_schedule
def tile_by_location(s):
    s.only_if("1" in {origin_of(op).scope for op in walk(s.payload, "linalg.matmul")})
    in_tiles(s)


HAND_WRITTEN = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %kernels = "mlirpipe.only_in"(%root) {patterns = ["1"]}
        : (!transform.any_op) -> !transform.any_op
    transform.foreach %kernels : !transform.any_op {
    ^bb0(%kernel: !transform.any_op):
      %op = transform.structured.match attributes {mlirpipe.stage = "result"} in %kernel
          : (!transform.any_op) -> !transform.any_op
      %tile, %loop = transform.structured.tile_using_forall %op tile_sizes [3]
          : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    }
    transform.yield
  }
}"""


def linears(count=3):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count))).eval()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def blocks():
    return nn.Sequential(*(Block() for _ in range(5))).eval()


def with_stages(*stages, before=SCHEDULE):
    return {"pipeline": mlirpipe.Pipeline.default("cpu").insert_before(before, *stages)}


def only(*patterns):
    return functools.partial(tile_in_scopes, patterns=patterns)


def changed(compiled):
    """The leading scope of each call that a user's schedule changed."""
    names = {kernel.name for kernel in compiled.kernels if kernel.changed_by}
    (plan,) = compiled._first.program.plans
    return [step.scopes[0] for step in plan.steps if step.kernel in names]


@pytest.mark.parametrize(
    ("stage", "wanted"),
    [
        (only("0"), ["0"]),
        (only("1"), ["1"]),
        (only("0", "2"), ["0", "2"]),
        (tile_by_location, ["1"]),
        (HAND_WRITTEN, ["1"]),
    ],
    ids=["first", "second", "two", "by location", "hand-written"],
)
def test_a_schedule_reaches_only_its_own_layers(stage, wanted):
    compiled = check(linears(), torch.randn(7, 32), options=with_stages(stage))
    assert changed(compiled) == wanted
    assert sorted(kernel.calls for kernel in compiled.kernels) == [1, 2]
    for kernel in compiled.kernels:
        assert f'loc("{kernel.scopes[0]}"' in kernel.ir("linalg")


def test_layers_share_a_kernel_while_a_schedule_treats_them_alike():
    compiled = check(linears(4), torch.randn(7, 32), options=with_stages(tile_by_depth))
    assert [kernel.scopes for kernel in compiled.kernels] == [("0", "2"), ("1", "3")]
    assert len({kernel.schedule for kernel in compiled.kernels}) == 2


def test_layers_that_fallbacks_part_are_told_apart():
    class Parted(nn.Linear):
        def forward(self, x):
            return torch.special.bessel_j0(super().forward(x))

    model = nn.Sequential(*(Parted(32, 32) for _ in range(3))).eval()
    compiled = check(model, torch.randn(7, 32), fallback=True, options=with_stages(only("1")))
    assert [(k.scopes, bool(k.changed_by)) for k in compiled.kernels] == [
        (("0", "2"), False),
        (("1",), True),
    ]


def test_a_repeated_layer_is_split_alike_in_a_compile_and_in_a_whole_module():
    modules, compile_module = [], subgraph_compiler.compile_module

    def noting(module, *args, **options):
        modules.append(module.operation.get_asm(enable_debug_info=True))
        return compile_module(module, *args, **options)

    options = with_stages(only("3.up"))
    with mock.patch.object(subgraph_compiler, "compile_module", noting):
        compiled = check(blocks(), torch.randn(7, 32), options=options)
    assert "mlirpipe.repeated" in modules[0] and changed(compiled) == ["3.up"]

    module, pipeline = ir.Module.parse(modules[0], new_context()), options["pipeline"]
    pipeline[: pipeline.index(SCHEDULE)].run(module)
    (kernel,) = (k for k in functions.kernels(module) if "mlirpipe.scheduled" in k.attributes)
    assert [site[0].scope for site in selection.sites_of(kernel)] == ["3.up"]


def test_a_declined_kernel_comes_from_the_cache():
    model, x = blocks(), torch.randn(7, 32)
    mlirpipe.compile(model, (x,))
    built, start = Counter(), KernelBuilder.start

    def counting(builder, source, choices):
        built[source.name] += 1
        return start(builder, source, choices)

    with mock.patch.object(KernelBuilder, "start", counting):
        compiled = mlirpipe.compile(model, (x,), **with_stages(only("1.up")))
    assert built == {kernel.name: 1 for kernel in compiled.kernels if kernel.changed_by}


@mlirpipe.register_pass
@pattern("math.exp")
def exp_to_negation(op, scopes: tuple[str, ...] = ()):
    return arith.negf(op.operand) if is_in(op, *scopes) else None


@mlirpipe.register_pass
@pattern("math.exp")
def exp_to_negation_in_the_second(op):
    return arith.negf(op.operand) if is_in(op, "1") else None


class Exponential(nn.Linear):
    def forward(self, x):
        return (super().forward(x) / 8).exp()


@pytest.mark.parametrize("before", ["mlirpipe-fuse", SCHEDULE, "mlirpipe-cpu-lower"])
def test_a_pass_selects_wherever_it_stands(before):
    model, x = nn.Sequential(*(Exponential(32, 32) for _ in range(3))), torch.randn(7, 32)
    options = with_stages("exp-to-negation{scopes=1}", before=before)
    wanted = model[2](-nn.Linear.forward(model[1], model[0](x)) / 8)
    assert_near(mlirpipe.compile(model, (x,), **options)(x), wanted)


@pytest.mark.parametrize("before", [SCHEDULE, "mlirpipe-cpu-lower"])
def test_a_pass_cannot_select_unannounced_in_a_shared_kernel(before):
    model = nn.Sequential(*(Exponential(32, 32) for _ in range(3)))
    options = with_stages(exp_to_negation_in_the_second, before=before)
    with pytest.raises(mlirpipe.Error, match="give the pass an option `scopes`"):
        mlirpipe.compile(model, (torch.randn(7, 32),), **options)


@pytest.mark.parametrize(
    "stage", [only("1.upp"), HAND_WRITTEN.replace('["1"]', '["1.upp"]')], ids=["Python", "IR"]
)
def test_a_pattern_that_matches_nothing_is_an_error(stage):
    with pytest.raises(InputError, match=r"'1.upp' matches no scope.*did you mean '1.up'"):
        mlirpipe.compile(blocks(), (torch.randn(7, 32),), **with_stages(stage))


def test_mlirpipe_opt_selects_and_checks_patterns_too(opt):
    text = mlirpipe.import_model(linears(), (torch.randn(7, 32),)).operation.get_asm(
        enable_debug_info=True
    )
    forming = ["--mlirpipe-fuse", "--mlirpipe-outline-kernels", "--mlirpipe-merge-kernels"]
    printed = opt(text, *forming, "--tile-in-scopes=patterns=1").out.decode()
    assert re.findall(r"call @(\w+)", printed) == ["matmul_0", "matmul_0_0", "matmul_0"]
    assert re.findall(r"@(\w+)\(.*mlirpipe.scheduled", printed) == ["matmul_0_0"]
    assert "'3' matches no scope" in opt(text, *forming, "--tile-in-scopes=patterns=3").err
