"""Plain `generate()` under `model.compile`, and attention over a cache."""

import copy
import math

import pytest
import torch
import transformers as hf
from eager import assert_same, poisoned
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler import variants

SHARED = {"vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    variants._summaries.clear()
    with torch.no_grad(), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def llama():
    sizes = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **SHARED, initializer_range=0.3))


def gpt2():
    config = hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, **SHARED, initializer_range=0.3)
    return hf.GPT2LMHeadModel(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "batch", "options"),
    [
        pytest.param(llama, 1, {"cache_implementation": "static"}, id="static cache"),
        pytest.param(gpt2, 2, {"num_beams": 2}, id="padded beams"),
    ],
)
def test_prompts_of_any_length_take_four_compiles(build, batch, options):
    eager = build().eval()
    model = copy.deepcopy(eager)
    model.compile(backend="mlirpipe", options={"freeze": True, "fallback": False})
    for length in (5, 9, 2, 17, 3, 140):
        ids, mask = torch.randint(3, 61, (batch, length)), torch.ones(batch, length, dtype=int)
        mask[1:, : length // 2] = 0
        request = {"attention_mask": mask, "min_new_tokens": 4, "max_new_tokens": 4, **options}
        assert torch.equal(model.generate(ids, **request), eager.generate(ids, **request))
    assert len(mlirpipe.summaries()) <= 4


def decoding_step(keys, values, query, new, at, visible):
    keys.index_copy_(2, at, new)
    values[:, :, at] = -new
    shared = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (keys, values))
    return F.scaled_dot_product_attention(query, *shared, visible)


def step_inputs(capacity, filled, queries, as_bias):
    at = torch.arange(filled - queries, filled)
    visible = torch.arange(capacity) <= at[:, None]
    mask = torch.where(visible, torch.randn(capacity), -math.inf) if as_bias else visible
    cache = [torch.randn(1, 2, capacity, 16) for _ in range(2)]
    return *cache, torch.randn(1, 6, queries, 16), torch.randn(1, 2, queries, 16), at, mask


@pytest.mark.parametrize(("queries", "as_bias"), [(1, False), (5, True)])
@pytest.mark.parametrize("through_dynamo", [False, True])
def test_attention_reads_only_the_filled_part_of_a_cache(through_dynamo, queries, as_bias):
    compiled = torch.compile(decoding_step, backend="mlirpipe", options={"fallback": False})
    if not through_dynamo:
        example = step_inputs(300, 9, queries, as_bias)
        compiled = mlirpipe.compile(decoding_step, example, fallback=False)
    for filled in (5, 37, 300):
        args = step_inputs(300, filled, queries, as_bias)
        twins = copy.deepcopy(args)
        for cache in args[:2]:
            cache[:, :, filled:] = math.nan
        with poisoned():
            assert_same(compiled(*args), decoding_step(*twins), atol=1e-5, rtol=1e-5)
        assert_same(args[0][:, :, :filled], twins[0][:, :, :filled])
    assert len(mlirpipe.summaries()) == 1


def test_a_steps_work_and_memory_hardly_depend_on_the_capacity():
    """Only the kernel that finds the last visible key reads the whole mask."""
    flops, arenas = [], []
    for capacity in (256, 4096):
        args = step_inputs(capacity, 20, 1, False)
        compiled = mlirpipe.compile(decoding_step, args)
        arenas.append([plan.arena_bytes for plan in compiled._first.program.plans])
        flops.append(compiled.profile(*args).total.flops)
    assert flops[1] - flops[0] <= 3 * (4096 - 256)
    assert arenas[0] == arenas[1]


def test_a_row_of_the_least_float_hides_nothing():
    args = step_inputs(300, 9, 2, True)
    args[-1].clamp_(min=torch.finfo(torch.float32).min)
    compiled = mlirpipe.compile(decoding_step, args)
    for row in (None, torch.finfo(torch.float32).min):
        args[-1][1] = row or args[-1][1]
        assert_same(compiled(*copy.deepcopy(args)), decoding_step(*copy.deepcopy(args)))
