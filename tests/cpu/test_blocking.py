"""Contractions whose K is cut in chunks, and attention over blocks of keys."""

import pytest
import torch
import torch.nn.functional as F
from eager import assert_same, check, poisoned
from slow_cases import slow
from torch import nn

import mlirpipe

R = torch.randn


class Gated(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.gate, self.up = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize(
    ("make", "transform"),
    [
        pytest.param(lambda: (nn.Linear(8192, 200), R(301, 8192)), "k_block", id="blocks"),
        pytest.param(lambda: (nn.Linear(8209, 200), R(301, 8209)), "k_block", id="steps left over"),
        pytest.param(lambda: (Gated(8192, 130), R(271, 8192)), "k_block", id="two products"),
        pytest.param(lambda: (nn.Linear(8209, 200), R(61, 8209)), "split_k", id="few panels"),
        pytest.param(lambda: (nn.Linear(4099, 70), R(1, 4099)), "split_k", id="one row"),
        pytest.param(
            lambda: (torch.matmul, R(9, 40_001) / 200, R(40_001, 33)), "split_k", id="live"
        ),
        pytest.param(
            lambda: (lambda a, b: a.T @ b, R(300, 37), R(300, 131)), "pack_inputs", id="TN"
        ),
    ],
)
def test_contractions(make, transform):
    compiled = check(*make(), atol=1e-4, rtol=1e-4)
    assert any(f".{transform}" in kernel.schedule for kernel in compiled.kernels)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_blocks_of_k_keep_few_partial_sums(is_dynamic):
    model, image = nn.Conv2d(1024, 64, 3, stride=2, padding=1), R(5, 1024, 61, 59)
    options = {"dynamic_shapes": is_dynamic}
    compiled = check(model, image, options=options, atol=1e-4, rtol=1e-4)
    assert any(".k_block" in kernel.schedule for kernel in compiled.kernels)
    (plan,) = compiled._first.program.plans
    assert max(kernel.thread_scratch_bytes for kernel in plan.kernels.values()) < 2 << 20


def hides_some(queries, keys):
    """A band, a row with nothing visible, and a tail that no row sees."""
    gap = torch.arange(keys) - torch.arange(queries)[:, None] * keys // queries
    mask = (gap.abs() < 70) & (torch.arange(keys) < keys - 20)
    mask[queries // 2] = queries == 1
    return mask


@pytest.mark.parametrize("target", ["cpu", slow("x86-64-v2")])
@pytest.mark.parametrize(("queries", "keys"), [(1, 301), (3, 131), (50, 301), (200, 37)])
@pytest.mark.parametrize("kind", ["plain", "bool", "bias"])
def test_attention(kind, queries, keys, target):
    mask = hides_some(queries, keys)
    masks = {
        "plain": [],
        "bool": [mask],
        "bias": [R(4, queries, keys).masked_fill(~mask, -torch.inf)],
    }
    args = R(2, 4, queries, 24) * 3, R(2, 2, keys, 24), R(2, 2, keys, 40), *masks[kind]

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True)

    compiled = check(attend, *args, options={"target": target}, atol=2e-5, rtol=1e-4)
    assert any("block_attention" in kernel.schedule for kernel in compiled.kernels)


def test_attention_for_any_number_of_queries_around_the_few_that_go_in_turn():
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True)

    def operands(count):
        return R(2, 6, count, 24), R(2, 2, 301, 24), R(2, 2, 301, 40), hides_some(count, 301)

    auto = torch.export.Dim.AUTO
    sizes = (({2: auto}, None, None, {0: auto}),)
    compiled = mlirpipe.compile(attend, operands(5), dynamic_shapes=sizes, fallback=False)
    for args in map(operands, (1, 2, 12, 13, 40)):
        with poisoned():
            torch.testing.assert_close(compiled(*args), attend(*args), atol=2e-5, rtol=1e-4)


class Cross(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def test_one_kernel_serves_one_query_and_many():
    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes, compiled = ({2: queries}, {2: keys}, {2: keys}), None
    for counts in [(5, 9), (1, 300), (1, 1), (2, 1), (70, 97)]:
        args = R(1, 2, counts[0], 16), R(1, 2, counts[1], 16), R(1, 2, counts[1], 16)
        compiled = compiled or mlirpipe.compile(Cross(), args, dynamic_shapes=shapes)
        with poisoned():
            assert_same(compiled(*args), Cross()(*args), atol=1e-5, rtol=1e-4)


def test_attention_leaves_the_callers_denormals_alone():
    check(Cross(), R(1, 2, 40, 16) * 50, R(1, 2, 40, 16), R(1, 2, 40, 16), atol=1e-4, rtol=1e-3)
    assert (torch.full([1 << 20], 1e-30) * 1e-10 > 0).all()


def test_exact_attention_reads_hidden_values():
    q, k, v = R(3, 1, 1, 200, 16)
    v[..., -1, :] = torch.nan
    mask = (torch.arange(200) < 50)[None]
    compiled = mlirpipe.compile(F.scaled_dot_product_attention, (q, k, v, mask), exact=True)
    assert compiled(q, k, v, mask).isnan().all()


def test_the_steps_of_a_recurrence_share_their_kernels():
    counts = [len(check(nn.LSTM(8, 24), R(steps, 3, 8)).kernels) for steps in (8, 14)]
    assert counts[0] == counts[1]


def test_attention_in_windows_is_one_kernel():
    def in_windows(image, bias):
        windows = (
            image.view(3, 2, 5, 3, 7, 2, 16).permute(0, 1, 3, 5, 2, 4, 6).reshape(3, 6, 2, 35, 16)
        )
        return F.scaled_dot_product_attention(*windows, bias)

    compiled = check(in_windows, R(3, 10, 21, 32), R(2, 35, 35), atol=2e-5, rtol=1e-4)
    assert sum("block_attention" in kernel.schedule for kernel in compiled.kernels) == 1
