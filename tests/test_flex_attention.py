"""`flex_attention` is one attention kernel, which reads no key that its block mask hides."""

import math

import pytest
import torch
from eager import assert_same, check, poisoned
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)
from torch.nn.functional import scaled_dot_product_attention

import mlirpipe

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
slow = pytest.mark.slow
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


def alibi(score, _batch, head, query, key):
    return score + SLOPES[head] * (key - query)


def window(_batch, _head, query, key):
    """The first query sees nothing."""
    return (key < query) & (query - key <= 40)


def operands(queries, keys=None, batch=2, dtype=torch.float32):
    shapes = (4, queries, 16), (2, keys or queries, 16), (2, keys or queries, 24)
    return [torch.randn(batch, *shape, dtype=dtype) for shape in shapes]


def documents_in_a_window(tokens, batch=2, side=32):
    documents = (torch.rand(batch, tokens) < 0.03).cumsum(-1)

    def same_document(batch, _head, query, key):
        return documents[batch, query] == documents[batch, key]

    return create_block_mask(
        and_masks(window, same_document), batch, None, tokens, tokens, "cpu", side
    )


def attend(query, key, value, mask, score_mod=alibi, **options):
    return flex_attention(query, key, value, score_mod, mask, enable_gqa=True, **options)


def kinds(compiled):
    return [kernel.name.rpartition("_")[0] for kernel in compiled.kernels]


def test_captured_tensors_and_a_constant_mask_are_one_kernel_that_stores_no_scores():
    mask = documents_in_a_window(160)
    compiled = check(lambda *each: attend(*each, mask), *operands(160), **CLOSE)
    assert kinds(compiled) == ["attention"]
    assert "block_attention" in compiled.kernels[0].schedule
    assert "160x160" not in compiled.kernels[0].ir("scheduled")


@slow
def test_a_mask_that_is_an_argument_may_change_and_have_any_length():
    compiled = mlirpipe.compile(attend, (*operands(70), documents_in_a_window(70)), fallback=False)
    for number, tokens in enumerate((70, 100, 133, 97, 160)):
        args = *operands(tokens), documents_in_a_window(tokens)
        with poisoned():
            assert_same(compiled(*args), attend(*args), **CLOSE)
        if number == 1:
            kernels = [kernel.ir("linalg") for kernel in compiled.kernels]
    assert [kernel.ir("linalg") for kernel in compiled.kernels] == kernels


@slow
def test_torch_compile_with_run_time_sizes():
    compiled = torch.compile(attend, backend="mlirpipe", dynamic=True, options={"fallback": False})
    for tokens, batch in ((70, 2), (133, 5)):
        args = *operands(tokens, batch=batch), documents_in_a_window(tokens, batch)
        assert_same(compiled(*args), attend(*args), **CLOSE)


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_80", marks=slow)])
def test_the_lists_of_blocks_decide_and_hidden_blocks_are_not_read(target):
    """PyTorch's reference ignores the lists, so the expected result comes from a dense mask."""
    counts, columns = torch.tensor([[[2, 0]]]), torch.tensor([[[[2, 0, 1], [1, 1, 1]]]])
    mask = BlockMask.from_kv_blocks(counts.int(), columns.int(), seq_lengths=(140, 300))
    query, key, value = operands(140, 300, batch=1)
    dense = (torch.arange(140)[:, None] < 128) & (torch.arange(300) // 128 != 1)
    expected = scaled_dot_product_attention(query, key, value, dense, enable_gqa=True)
    value[:, :, 128:256] = math.nan
    args = query, key, value, mask, None
    options = {} if target == "cpu" else {"target": target, "emulate": True}
    assert_same(mlirpipe.compile(attend, args, fallback=False, **options)(*args), expected, **CLOSE)


@slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alibi_a_window_and_documents_in_the_emulator(target, dtype):
    args = *operands(150, batch=1, dtype=dtype), documents_in_a_window(150, 1, side=64)
    close = CLOSE if dtype == torch.float32 else {"rtol": 2e-2, "atol": 2e-2}
    compiled = check(attend, *args, options={"target": target, "emulate": True}, **close)
    assert "attention" in kinds(compiled)


@slow
@pytest.mark.parametrize("options", [{}, {"target": "sm_80", "emulate": True}])
def test_the_log_sum_exp_is_minus_infinity_for_a_hidden_row(options):
    mask = documents_in_a_window(70)

    def both(*each):
        result, extra = attend(*each, mask, return_aux=AuxRequest(lse=True))
        return result, extra.lse

    args = operands(70)
    compiled = check(both, *args, options=options, **CLOSE)
    assert compiled(*args)[1][:, :, 0].isneginf().all()
    assert options or "block_attention" in compiled.kernels[0].schedule


BIAS, BY_DISTANCE, CAP = torch.randn(2, 1, 50, 75), torch.randn(4, 75), torch.tensor(3.0)
SCORE_MODS = {
    "soft cap": lambda s, b, h, i, j: CAP * torch.tanh(s / CAP),
    "indexed in turn": lambda s, b, h, i, j: s + BIAS[b][0][i][j],
    "indexed from the end": lambda s, b, h, i, j: s + BY_DISTANCE[h, i - j],
    "computed slopes": lambda s, b, h, i, j: s - torch.exp2(-h - 1.0) * (i - j).abs(),
    "beyond 32 bits": lambda s, b, h, i, j: s + (i - j) * 10**9 / 10**10,
    "hiding": lambda s, b, h, i, j: torch.where((i + j) % 3 == 0, -math.inf, s),
}


@slow
@pytest.mark.parametrize("name", SCORE_MODS)
def test_functions_of_scores(name):
    compiled = check(
        lambda *each: attend(*each, None, SCORE_MODS[name]), *operands(50, 75), **CLOSE
    )
    assert kinds(compiled) == ["attention"]


@slow
@pytest.mark.parametrize(("queries", "side"), [(1, 32), (3, 128), (60, (20, 50)), (60, 8)])
def test_few_queries_odd_blocks_and_a_mask_for_each_head(queries, side):
    def mask_mod(_batch, head, query, key):
        return (key + 70 * head - query) % 300 < 90

    mask = create_block_mask(mask_mod, None, 4, queries, 300, "cpu", side)
    check(attend, *operands(queries, 300), mask, **CLOSE)


@slow
def test_a_function_that_cannot_be_compiled_runs_in_pytorch():
    def score_mod(score, _batch, head, query, key):
        return score + torch.digamma(SLOPES[head] + query + key)

    args = *operands(40), documents_in_a_window(40), score_mod
    assert (
        "aten.digamma" in check(attend, *args, fallback=True, **CLOSE).summary.fallbacks[0].reason
    )


@slow
def test_an_index_out_of_range_is_an_error():
    def biased(bias, *each):
        return attend(*each, None, lambda s, b, h, i, j: s + bias[j])

    args = torch.randn(19), *operands(20)
    compiled = mlirpipe.compile(biased, args)
    with pytest.raises(IndexError):
        compiled(*args)


@slow
def test_transformers_makes_its_mask_inside_the_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Gemma2Config(**sizes, **heads, sliding_window=50, use_cache=False)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    calls = [
        {
            "input_ids": torch.randint(50, (2, n)),
            "attention_mask": torch.arange(n) < torch.tensor([[n], [99]]),
        }
        for n in (150, 170, 300)
    ]
    with torch.no_grad():
        expected = [model(**call) for call in calls]
    model.set_attn_implementation("flex_attention")
    compiled = mlirpipe.compile(model, (), calls[0], fallback=False)
    assert "attention" in kinds(compiled)
    for call, result in zip(calls, expected, strict=True):
        assert_same(compiled(**call)[0][:, :99], result[0][:, :99], **CLOSE)
