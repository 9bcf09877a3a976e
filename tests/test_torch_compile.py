"""`torch.compile(backend="mlirpipe")`."""

import copy
import ctypes
import gc
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe
from mlirpipe.compiler import variants


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()
    variants._summaries.clear()


def fast(model, **options):
    return torch.compile(model, backend="mlirpipe", options=options)


def mlp():
    return nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 5))


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        return self.second(x).tanh() if x.sum() > 0 else self.second(-x)


@torch.no_grad()
def test_graph_breaks_keep_the_models_scopes():
    model = nn.Sequential()
    model.add_module("body", nn.Sequential(Broken(), nn.Softmax(-1)))
    compiled = fast(model)
    for x in (torch.full((2, 4), 9.0), torch.full((2, 4), -9.0)):
        assert_same(compiled(x), model(x))
    scopes = {scope for summary in mlirpipe.summaries() for scope in summary.by_scope()}
    assert {"body.0", "body.0.first", "body.0.second"} <= scopes <= set(dict(model.named_modules()))


def test_graphs_with_only_side_effects_or_nothing():
    def function(x, y):
        x.add_(1)
        torch._dynamo.graph_break()
        y.sin()

    x = torch.zeros(3)
    assert fast(function)(x, torch.ones(2)) is None
    assert x.tolist() == [1, 1, 1]


def test_mutation_aliasing_and_mixed_outputs():
    def function(x, y, *, scale):
        x[0] *= scale
        doubled = y * 2
        return {"view": x.t(), "none": None, "size": len(x), "pair": (doubled, doubled[1:])}

    x = torch.randn(3, 4)
    expected_x = x.clone()
    actual = fast(function)(x, x[0], scale=3.0)
    assert_same((actual, x), (function(expected_x, expected_x[0], scale=3.0), expected_x))
    assert actual["view"].data_ptr() == x.data_ptr()
    assert actual["pair"][1].data_ptr() == actual["pair"][0][1:].data_ptr()


def test_inputs_are_written_in_eagers_order():
    def function(x, y, z):
        before = x.clone()
        x.copy_(y)
        y.copy_(before)
        z.data = x + 1
        return before, z * 2

    given = [torch.randn(3) for _ in range(3)]
    expected = copy.deepcopy(given)
    assert_same((fast(function)(*given), given), (function(*expected), expected))


@pytest.mark.parametrize("wanted", [0, 2])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_double_backward_raises(activation, wanted):
    model = nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 1), nn.Sigmoid())
    x = torch.randn(2, 3, requires_grad=True)
    loss = fast(model)(x).sum()
    with pytest.raises((RuntimeError, mlirpipe.Error), match=r"double backward|create_graph"):
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.autograd.grad(loss + gradient.square().sum(), model[wanted].bias)


def test_double_backward_raises_when_only_results_are_saved():
    x = torch.randn(3, requires_grad=True)
    loss = fast(lambda x: x.exp())(x).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_same(gradient, x.exp())
    with pytest.raises((RuntimeError, mlirpipe.Error), match="double backward"):
        torch.autograd.grad(loss + gradient.square().sum(), x)


def test_odd_tensors():
    def function(x):
        return (x * 2).exp(), x.sum()

    compiled = fast(function, fallback=False)
    strided = torch.randn(4, 3).t(), torch.randn(4).expand(3, 4), torch.randn(13)[1:].view(3, 4)
    for x in (torch.randn(3, 4), *strided, torch.randn(0, 4), torch.tensor(2.0)):
        assert_same(compiled(x), function(x), check_stride=True)


def test_changing_shapes_and_scalars_specialise():
    def function(x, count, scale):
        return x.reshape(-1, 2)[:count].softmax(-1) * scale + x.shape[0], x.shape[0] + count

    compiled = fast(function, fallback=False)
    for size, count, scale in [(8, 2, 0.5), (12, 3, 1.5), (20, 4, 2.5), (12, 2, 3.5)]:
        x = torch.randn(size)
        assert_same(compiled(x, count, scale), function(x, count, scale))
    compiles = len(mlirpipe.summaries())
    compiled(torch.randn(20), 4, 7.5)
    assert len(mlirpipe.summaries()) == compiles


def test_inference_mode_and_autocast():
    model, x = mlp(), torch.randn(4, 7)
    compiled = fast(model, fallback=False)
    with torch.inference_mode():
        assert_same(compiled(x), model(x))
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(compiled(x), model(x), atol=1e-2, rtol=2e-2)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_paths_of_torchs_own_transformer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    def function(x, padding):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding)

    assert_same(fast(function, fallback=False)(x, padding), function(x, padding))


def step_with_fused_optimizer(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


@torch.no_grad()
def test_weights_stay_live():
    model, x = mlp(), torch.randn(4, 7)
    compiled = fast(model)
    for change in (
        lambda model: None,
        lambda model: model.load_state_dict(mlp().state_dict()),
        lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[2].weight.detach().numpy().fill(0.5),
        lambda model: setattr(model[0].weight, "data", torch.randn(7, 13).t()),
        step_with_fused_optimizer,
    ):
        change(model)
        assert_same(compiled(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_two_instances_of_one_class(freeze):
    models, x = [mlp(), mlp()], torch.randn(4, 7)
    compiled = [fast(model, freeze=freeze) for model in models]
    for index in (0, 1, 0):
        assert_same(compiled[index](x), models[index](x))


@torch.no_grad()
def test_frozen_weights_go_with_the_model():
    model, x = nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3)).eval(), torch.randn(4, 7)
    compiled = fast(model, freeze=True)
    assert_same(compiled(x), model(x))
    weight = weakref.ref(model[0].weight)
    del model, compiled
    gc.collect()
    assert weight() is None


def test_threads_and_earlier_results():
    model, inputs = mlp().requires_grad_(False), list(torch.randn(64, 6, 7))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast(model), inputs)), [model(x) for x in inputs])


def test_bad_options_are_named():
    with pytest.raises(Exception, match="unknown option 'frozen'"):
        fast(mlp(), frozen=True)(torch.randn(4, 7))
    with pytest.raises(mlirpipe.Error, match="lgamma"):
        fast(lambda x: x.lgamma(), fallback=False)(torch.rand(3))


def small_cnn():
    layers = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 8, 3, stride=2, groups=2), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(8, 5)),
    )
    return layers, torch.randn(4, 6, 3, 11, 12), torch.randint(5, (4, 6))


def small_transformer():
    block = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, activation="gelu", batch_first=True)
    layers = nn.Sequential(nn.Embedding(20, 16), block, nn.Linear(16, 20), nn.Flatten(0, 1))
    return layers, torch.randint(20, (4, 3, 7)), torch.randint(20, (4, 21))


@pytest.mark.parametrize("build", [small_cnn, small_transformer])
def test_training_gives_eagers_losses(build):
    model, batches, labels = build()
    twin = copy.deepcopy(model)

    def train(forward):
        optimizer, losses = torch.optim.SGD(forward.parameters(), lr=0.05, momentum=0.8), []
        for step in range(50):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(forward(batches[step % 4]), labels[step % 4])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    losses = train(fast(model))
    torch.testing.assert_close(losses, train(twin), rtol=1e-3, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-2, atol=1e-3)
    assert losses[-4:].mean() < losses[:4].mean()
    forward, backward = mlirpipe.summaries()
    assert not forward.fallbacks and not backward.fallbacks
    assert set(backward.by_scope()) <= set(dict(model.named_modules()))


class MallocCounts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    """In use by malloc and by Python. Resident memory also moves when the system pages."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocCounts
    *_, mapped, _, _, in_use, _, _ = mallinfo().counts
    return mapped + in_use + 32 * sys.getallocatedblocks()


@pytest.mark.slow
@pytest.mark.parametrize("through_dynamo", [False, True])
@torch.no_grad()
def test_ten_thousand_calls_leak_nothing(through_dynamo):
    model, x = mlp(), torch.randn(32, 7)

    def function(x):
        return model(model(x).lgamma().repeat(1, 2)[:, :7])

    compiled = fast(function) if through_dynamo else mlirpipe.compile(function, (x,))

    def usage_after(calls):
        for _ in range(calls):
            compiled(x)
        gc.collect()
        objects = len(gc.get_objects())
        return heap_bytes(), objects

    (memory, objects), (memory_after, objects_after) = usage_after(1000), usage_after(10_000)
    assert memory_after - memory < 2**18
    assert objects_after - objects < 100


def test_jagged_inputs():
    layer = nn.Linear(6, 5).requires_grad_(False)

    def function(x):
        y = nn.functional.gelu(layer(x))
        return y, y.values().sum(0)

    compiled = fast(function)
    for lengths in ((3, 12, 5), (2, 7, 4), (1, 9)):
        x = torch.nested.nested_tensor([torch.randn(n, 6) for n in lengths], layout=torch.jagged)
        (actual, total), (expected, expected_total) = compiled(x), function(x)
        assert actual.shape == expected.shape
        assert_same((actual.unbind(), total), (expected.unbind(), expected_total))


class Region(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + self.dense(x).tanh()


@pytest.mark.parametrize("trains", [False, True])
def test_nested_regions_are_compiled_under_their_own_scopes(trains):
    model = nn.Sequential(Region(), Region(), Region()).requires_grad_(trains)
    compiled = fast(model, freeze=True, fallback=False)
    for rows in (3, 5):
        x = torch.randn(rows, 4)
        results = compiled(x), model(x)
        assert_same(*results)
        if trains:
            assert_same(*(torch.autograd.grad(y.sum(), [*model.parameters()]) for y in results))
    assert {"0.dense", "1.dense", "2.dense"} <= mlirpipe.summaries()[0].by_scope().keys()


class SharedForward(nn.Module):
    def forward(self, x, mode="plain"):
        return x + len(mode)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda n: (torch.ones(n),), "dimension 0 of x went from 7 to 8; pass dynamic=True"),
        (lambda n: (torch.ones(2), "a" * n), "mode is no longer 'aaaaaaa'"),
    ],
)
def test_the_warning_of_recompiles_counts_one_model_and_says_what_to_do(arguments, reason):
    first, second = (type(name, (SharedForward,), {})() for name in ("First", "Second"))
    for model in (first, second):
        model.compile(backend="mlirpipe", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=20):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "mlirpipe")
            for n in range(2, 8):
                first(*arguments(n))
            second(*arguments(9))
        with pytest.warns(UserWarning, match=f"First for the 7th time: {reason}"):
            first(*arguments(8))
