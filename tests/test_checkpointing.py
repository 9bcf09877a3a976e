"""Training with activation checkpointing, in one process and in two."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from eager import assert_near
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mlirpipe
from mlirpipe.compiler import variants

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    variants._summaries.clear()


def llama(**checkpointing):
    """Only the queries' and the values' weights are trained."""
    sizes = {"hidden_size": 16, "intermediate_size": 48, "vocab_size": 40, "num_hidden_layers": 2}
    config = hf.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, use_cache=False, **sizes)
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(config).train()
    for name, weight in model.named_parameters():
        weight.requires_grad_("q_proj" in name or "v_proj" in name)
    model.gradient_checkpointing_enable(checkpointing)
    return model


def gradients(model, ids):
    model(input_ids=ids, labels=ids).loss.backward()
    found = [weight.grad for weight in model.parameters() if weight.requires_grad]
    model.zero_grad()
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*args), saved


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_layers_of_transformers_are_compiled_and_recomputed(reentrant):
    model, ids = llama(use_reentrant=reentrant), torch.randint(40, (2, 11))
    compiled = torch.compile(model, backend="mlirpipe")
    actual, saved = saved_by(gradients, compiled, ids)
    assert_near(actual, gradients(model, ids))
    assert not [record for each in mlirpipe.summaries() for record in each.fallbacks]
    scopes = {scope for each in mlirpipe.summaries() for scope in each.by_scope()}
    assert {"model.layers.0.mlp.up_proj", "model.layers.1.self_attn.o_proj"} <= scopes
    assert not [tensor for tensor in saved if tensor.numel() == ids.numel() * 48]


def test_attention_is_recomputed_in_kernels_from_a_boolean_mask():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x, mask).square()

    def function(x, mask):
        return checkpoint(attend, x, mask, use_reentrant=False)

    x, mask = torch.randn(1, 2, 9, 4, requires_grad=True), torch.rand(9, 9) > 0.3
    compiled = torch.compile(function, backend="mlirpipe", options={"fallback": False})
    result, saved = saved_by(compiled, x, mask)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), mask.data_ptr()]
    assert_near(*(torch.autograd.grad(each.sum(), x) for each in (result, function(x, mask))))


def test_a_loss_saves_its_logits_and_no_probabilities():
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    logits, labels = (
        torch.randn(5, 70).bfloat16().requires_grad_(),
        torch.tensor([3, 0, -100, 69, 3]),
    )
    result, saved = saved_by(torch.compile(loss, backend="mlirpipe"), logits, labels)
    assert [tensor.dtype for tensor in saved if tensor.shape == logits.shape] == [torch.bfloat16]
    assert_near(*(torch.autograd.grad(x, logits) for x in (result, loss(logits, labels))), 1e-2)


@pytest.mark.slow
def test_a_size_of_heads_that_dynamo_varies_still_stores_no_scores():
    def loss(x):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True).square().sum()

    compiled = torch.compile(loss, backend="mlirpipe", dynamic=True)
    for shape in [(1, 2, 300, 16), (1, 3, 77, 16), (1, 2, 50, 8)]:
        x = torch.randn(shape, requires_grad=True)
        with torch.profiler.profile() as profile:
            actual = torch.autograd.grad(compiled(x), x)
        assert_near(actual, torch.autograd.grad(loss(x), x))
    names = " ".join(event.name for event in profile.events())
    assert "attention_gradient" in names and "matmul" not in names


def train_beside_another(rank, kind, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    plain = llama(use_reentrant=False)
    model = copy.deepcopy(plain)
    if kind == "ddp":
        # Buckets this small make Dynamo cut the graph between the layers.
        dist._DEFAULT_FIRST_BUCKET_BYTES = 1000
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-3)
    else:
        for part in (*model.model.layers, model):
            fully_shard(part)
    compiled = torch.compile(model, backend="mlirpipe")
    for lengths in [(9, 14), (21, 5)]:
        shares = [torch.randint(40, (1, length)) for length in lengths]
        torch._dynamo.maybe_mark_dynamic(shares[rank], 1)
        pairs = zip(*(gradients(plain, share) for share in shares), strict=True)
        assert_near(gradients(compiled, shares[rank]), [(one + other) / 2 for one, other in pairs])
    assert any("mlp.up_proj" in scope for s in mlirpipe.summaries() for scope in s.by_scope())
    assert not [record for each in mlirpipe.summaries() for record in each.fallbacks]
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_processes_find_the_mean_of_their_gradients(kind, tmp_path):
    torch.multiprocessing.spawn(train_beside_another, (kind, tmp_path / "store"), 2)
