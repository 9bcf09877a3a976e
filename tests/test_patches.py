"""Each patch of torch is still needed, still takes effect, and is undone.

When one of these fails on a new torch, read that patch against torch's source.
"""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from eager import assert_near
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.comptime import comptime
from torch._higher_order_ops import scan
from torch._meta_registrations import meta_copy_
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

from mlirpipe.api import backend
from mlirpipe.errors import CompileError
from mlirpipe.import_.capture.patches import (
    double_backward,
    export,
    gradients,
    hooks,
    isolation,
    padding_masks,
    plain_sizes,
    source_lines,
    whole_resizes,
    wrapper_guards,
)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, **options):
    return torch.export.export(Calls(function), (torch.randn(3, 4),), strict=False, **options)


def symbolic_tensor():
    return FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.empty(3, 4), static_shapes=False)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def boxed(graph, _inputs):
    return torch._functorch.aot_autograd.make_boxed_func(graph)


def compiled(function, backend):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def test_isolation_gives_other_threads_the_real_model():
    model, x, seen = nn.Linear(4, 2), torch.randn(3, 4), []
    thread, before = threading.get_ident(), dict(vars(nn.Module))

    def meanwhile(*_):
        if threading.get_ident() == thread:
            seen.extend([type(model.weight), in_another_thread(lambda: model(x))])

    model.register_forward_hook(meanwhile)
    with isolation.tracing_alone(), isolation.private_attributes([model]) as read:
        program = exported(model)
    assert issubclass(seen[0], FakeTensor)
    assert torch.equal(seen[1], functional.linear(x, model.weight, model.bias))
    assert (
        len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)) == 1
    )
    assert (id(model), "weight") in read
    assert dict(vars(nn.Module)) == before


def test_isolation_knows_each_table_of_a_module():
    model = nn.Module()
    model.a, model.b, model.c = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1)), nn.ReLU()
    filled = {name for name, value in vars(model).items() if isinstance(value, dict) and value}
    assert filled == set(isolation._TABLES)


@pytest.mark.parametrize("is_on", [False, True])
def test_export_sees_a_branch_on_one_row_only_if_small_sizes_are_allowed(is_on):
    with export.allowing_small_sizes(is_on):
        size = symbolic_tensor().shape[0]
        assert size != 1
    assert bool(size.node.shape_env.guards) == is_on


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_copy_adds_no_guard(is_patched):
    patch = export.copying_without_guards() if is_patched else nullcontext()
    with export.allowing_small_sizes(True), patch:
        x = symbolic_tensor()
        meta_copy_(x.new_empty(x.shape[0], 8)[:, ::2], x.new_empty(()))
    assert bool(x.fake_mode.shape_env.guards) != is_patched


def test_retracing_adds_no_guard_gives_no_warning_and_leaves_no_filter():
    program = exported(torch.relu, dynamic_shapes=({0: Dim.AUTO},))
    size = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
    guards = list(size.node.shape_env.guards)
    with warnings.catch_warnings(action="error", category=FutureWarning):
        with export.retracing(program):
            assert size < 100
            program.run_decompositions({})
        assert export._LEAF_SPEC_FILTER not in warnings.filters
    assert size.node.shape_env.guards == guards


def test_a_scan_may_capture_a_tensor_that_has_data():
    weight = torch.randn(4)

    def function(x):
        return scan(lambda total, row: (total + row * weight, row * 2), x[0] * 0, x)

    with pytest.raises(RuntimeError, match="data pointer"):
        exported(function)
    with export.scanning_with_real_tensors():
        exported(function)


def test_transformers_keeps_only_a_traced_padding_mask():
    masking = pytest.importorskip("transformers.masking_utils")
    assert "fast_all" in masking.flex_attention_mask.__code__.co_names
    with padding_masks.keeping_padding_masks():
        assert masking.fast_all(torch.ones(3))
        assert masking.fast_all(symbolic_tensor()) is False


def test_exports_check_of_inputs():
    program = exported(torch.relu, dynamic_shapes=({0: Dim("rows", max=9)},))
    placeholders, x = program.graph.find_nodes(op="placeholder"), torch.empty(9, 4)
    assert export.checked_inputs(program, placeholders, (x,), {})[0] is x
    for args in [torch.empty(10, 4)], [torch.empty(3, 5)], [x, x]:
        with pytest.raises((RuntimeError, ValueError)):
            export.checked_inputs(program, placeholders, tuple(args), {})


def test_source_lines_reach_into_plain_functions():
    def inner(x):
        return x.sin()

    def outer(x):
        source_lines.record_source_lines()
        return inner(x)

    (node,) = (node for node in exported(outer).graph.nodes if node.op == "call_function")
    line = inner.__code__.co_firstlineno + 1
    assert node.stack_trace == f'File "{__file__}", line {line}, in inner'


def test_plain_sizes():
    size = symbolic_tensor().shape[0]
    with plain_sizes.sizes_looking_plain(fixes_text=True):
        assert isinstance(size, int) and isinstance(size / 2, float) and isinstance(size > 9, bool)
        assert not size.node.shape_env.guards
        assert (repr(size + 1), f"{size:02}") == ("4", "03")
    assert size.node.shape_env.guards
    assert not isinstance(size, int)


def test_gradients_are_noticed_and_then_traced():
    gradient, x = torch.func.grad(lambda x: x.sin().sum()), torch.randn(3, 4)
    with gradients.stopping_at_gradients():
        with pytest.raises(gradients.Differentiates):
            gradient(x)
        assert_near(in_another_thread(lambda: gradient(x)), x.cos())
    program = exported(gradients.below_autograd()(gradient))
    assert program.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)
    assert_near(program.module()(x), x.cos())


def test_resizes_stay_whole_only_meanwhile():
    def resizes_in_both_graphs():
        ops = []

        def record(graph, _inputs):
            ops.extend(str(node.target) for node in graph.graph.nodes)
            return boxed(graph, _inputs)

        x = torch.randn(2, 2, 3, 5, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 3)
        resize = compiled(
            lambda x: functional.interpolate(x, scale_factor=2), aot_autograd(fw_compiler=record)
        )
        resize(x).sum().backward()
        return [op.split(".")[1] for op in ops if "upsample" in op]

    with whole_resizes.keeping_resizes_whole():
        assert resizes_in_both_graphs() == ["upsample_nearest2d", "upsample_nearest2d_backward"]
    assert not resizes_in_both_graphs()


def test_torch_drops_a_second_derivative_that_the_patch_refuses():
    def penalty_gradient(wrap):
        x, bias = (torch.randn(3, requires_grad=True) for _ in range(2))
        traced = aot_autograd(fw_compiler=boxed)
        function = compiled(lambda x, bias: (x + bias).exp(), lambda *args: wrap(traced(*args)))
        (slope,) = torch.autograd.grad(function(x, bias).sum(), x, create_graph=True)
        return torch.autograd.grad((slope + bias).sum(), bias)[0]

    assert torch.equal(penalty_gradient(lambda function: function), torch.ones(3))
    with pytest.raises((RuntimeError, CompileError), match="double backward"):
        penalty_gradient(double_backward.refusing_double_backward)


class Counted(TwoTensor):
    """Counts how often it is flattened, and has a `recipe` as quantised weights do."""

    flattened, recipe = 0, None

    def __tensor_flatten__(self):
        Counted.flattened += 1
        return ["a", "b"], self.recipe

    @staticmethod
    def __tensor_unflatten__(parts, recipe, size, stride):
        weight = Counted(parts["a"], parts["b"], size, stride)
        weight.recipe = recipe
        return weight


@pytest.mark.parametrize("is_patched", [False, True])
@torch.no_grad()
def test_a_subclass_is_flattened_once_and_another_recipe_is_compiled_again(is_patched):
    graphs = []

    def record(module, inputs):
        graphs.append(module)
        if is_patched:
            wrapper_guards.guard_wrappers_once(module, [0])
        return lambda *args: [args[0].a]

    function = compiled(lambda weight: weight + 1, record)
    first, alike, other = (Counted(torch.ones(2), torch.ones(2)) for _ in range(3))
    other.recipe = "int4"
    function(first), function(alike)
    Counted.flattened = 0
    function(first), function(alike)
    assert len(graphs) == 1
    assert (Counted.flattened == 0) == is_patched
    assert (wrapper_guards.wrapper_of(alike.a) is alike) == is_patched
    function(other)
    assert len(graphs) == 2


@torch.no_grad()
def test_an_unknown_torch_keeps_its_guards_and_sees_a_new_checkpoint(monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    assert wrapper_guards.knows_dynamos_guards()
    model, x = nn.Sequential(nn.Linear(64, 48, bias=False)), torch.randn(3, 64)
    other = copy.deepcopy(model)
    other[0].weight[0] += 1
    for each in (model, other):
        ao.quantize_(each, ao.Int8WeightOnlyConfig(version=2))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.130.0"))
    monkeypatch.delattr(backend, "guard_wrappers_once")
    torch._dynamo.reset()
    frozen = torch.compile(model, backend="mlirpipe", options={"freeze": True})
    frozen(x)
    model.load_state_dict(other.state_dict())
    assert_near(frozen(x), other(x), 1e-5)


def test_an_optimiser_reports_the_weights_that_it_steps(monkeypatch):
    stepped, idle, seen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2)), []
    register, handles = hooks.register_optimizer_step_post_hook, []
    monkeypatch.setattr(
        hooks, "register_optimizer_step_post_hook", lambda hook: handles.append(register(hook))
    )
    hooks.follow_optimizers(lambda weights: seen.extend(map(id, weights)))
    stepped.grad = torch.ones(2)
    with handles[0]:
        torch.optim.Adam([stepped, idle], fused=True).step()
    assert seen == [id(stepped)]


def test_dynamo_skips_a_hidden_function_and_what_it_calls():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    def outer(x):
        return inner(x)

    assert torch.compile(outer, backend="eager")(torch.zeros(())) == 1
    torch._dynamo.reset()
    assert torch.compile(hooks.hidden_from_dynamo(outer), backend="eager")(torch.zeros(())) == 0


def test_only_our_backend_traces_a_checkpoint_with_side_effects():
    seen = []

    def noting(x):
        seen.append(x.cos())
        return x.sin()

    def function(x):
        return torch.utils.checkpoint.checkpoint(noting, x, use_reentrant=False)

    x = torch.randn(3, requires_grad=True)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="side effect"):
        compiled(function, "eager")(x)
    compiled(function, "mlirpipe")(x).sum().backward()
    assert_near([x.grad, *seen], [x.cos(), x.cos()])


def test_a_hook_that_asks_for_gradients_does_not_have_the_rest_traced_in_vain():
    traces, counts = [], {}

    def note(_context):
        traces.append(None)

    def rest(x):
        comptime(note)
        return x.sin()

    def function(x):
        return rest(first(x))

    first = Calls(torch.cos)
    first.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())
    for name in ("eager", "mlirpipe"):
        torch._dynamo.reset()
        traces.clear()
        assert torch.compile(function, backend=name)(torch.ones(3)).requires_grad
        counts[name] = len(traces)
    assert counts["eager"] > counts["mlirpipe"] == 1
