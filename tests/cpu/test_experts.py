"""`_grouped_mm`, and other products with matrices that data picks from a stack."""

import pytest
import torch
from eager import assert_near
from torch import nn

import mlirpipe

EXPERTS, DEPTH, WIDTH = 5, 64, 72


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, DEPTH).bfloat16() / 8)

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weight.mT, offs=ends)


def routed(rows, among=range(EXPERTS)):
    chosen = torch.tensor(among)[torch.randint(len(among), (rows,))]
    ends = chosen.bincount(minlength=EXPERTS).cumsum(0).int()
    return torch.randn(rows, DEPTH).bfloat16(), ends


def error(got, want):
    return ((got - want).float().norm(dim=1) / want.float().norm(dim=1)).max()


@torch.no_grad()
@pytest.mark.parametrize(
    ("quantize", "limit"),
    [(None, 0.005), ("int4", 0.2), pytest.param("int8-weights", 0.02, marks=pytest.mark.slow)],
)
def test_any_number_of_rows_reads_one_packed_copy(quantize, limit):
    model, sizes = Experts(), {"x": {0: torch.export.Dim.DYNAMIC}, "ends": None}
    compiled = mlirpipe.compile(
        model, routed(9), dynamic_shapes=sizes, fallback=False, quantize=quantize
    )
    for rows in (2, 3, 5, 6, 21, 130):
        for among in (range(EXPERTS), [0], [4], [1, 3]):
            inputs = routed(rows, among)
            assert error(compiled(*inputs), model(*inputs)) < limit
    (plan,) = compiled._first.program.plans
    bits = {None: 16, "int4": 4.5, "int8-weights": 8.5}[quantize]
    assert compiled._compiles == 1
    assert sum(each.nbytes for each in plan.weights) <= EXPERTS * 128 * DEPTH * bits / 8
    compiled(torch.randn(7, DEPTH).bfloat16(), torch.tensor([9, -4, 1 << 30, 2, 0]).int())


@torch.no_grad()
def test_an_expert_that_is_not_chosen_is_not_read_or_counted():
    model, inputs = Experts(), routed(8, [0, 2])
    model.weight[[1, 3, 4]] = torch.nan
    compiled = mlirpipe.compile(model, inputs, fallback=False)
    assert error(compiled(*inputs), model(*inputs)) < 0.005
    flops = sum(row.delegated_flops for row in compiled.summary.by_operator().values())
    assert flops == pytest.approx(2 * 8 * DEPTH * WIDTH, rel=0.02)
    assert compiled._first.program.plans[0].arena_bytes < model.weight[0].nbytes


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("target", ["cpu", "x86-64-v3", "sm_80"])
def test_weights_that_are_inputs_in_each_form(target):
    def forms(x, weight, ends):
        by_rows = torch._grouped_mm(x, weight.mT, offs=ends)
        return (
            by_rows,
            torch._grouped_mm(weight, x.T, offs=ends),
            torch._grouped_mm(weight, weight.mT),
        )

    x, ends = routed(176)
    inputs = x, Experts().weight.detach(), ends // 8 * 8
    options = {"target": target, "emulate": target == "sm_80", "fallback": False}
    for got, want in zip(
        mlirpipe.compile(forms, inputs, **options)(*inputs), forms(*inputs), strict=True
    ):
        assert error(got.flatten(0, -2), want.flatten(0, -2)) < 0.005


@torch.no_grad()
def test_a_matrix_for_each_row_is_not_copied():
    weight = torch.randn(EXPERTS, DEPTH, WIDTH)

    def each_its_own(x, chosen):
        return torch.bmm(x, weight[chosen])

    inputs = torch.randn(7, 3, DEPTH), torch.randint(-EXPERTS, EXPERTS, (7,))
    compiled = mlirpipe.compile(each_its_own, inputs)
    assert_near(compiled(*inputs), each_its_own(*inputs))
    with pytest.raises(mlirpipe.errors.OutOfRangeError):
        compiled(inputs[0], torch.full((7,), EXPERTS))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("queries", [1, 40])
def test_attention_over_keys_that_are_picked(target, queries):
    def attend(query, keys, values, beams):
        return nn.functional.scaled_dot_product_attention(query, keys[beams], values[beams])

    inputs = *(torch.randn(3, 2, n, 32) for n in (queries, 50, 50)), torch.tensor([2, 0, 0])
    compiled = mlirpipe.compile(attend, inputs, target=target, emulate=target != "cpu")
    assert_near(compiled(*inputs), attend(*inputs))
    assert queries == 1 or any(each.name.startswith("attention") for each in compiled.kernels)
