"""Rotary embeddings that are written with complex numbers are computed on real parts."""

import pytest
import torch
from eager import assert_same, check

TURNS = torch.polar(torch.ones(64, 8), torch.randn(64, 8))


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    turns = turns[: x.shape[1]].view(1, x.shape[1], 1, -1)
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def test_a_table_of_turns_is_one_kernel_at_any_length():
    compiled = check(lambda x: rotate(x, TURNS), torch.randn(2, 5, 3, 16))
    x = torch.randn(2, 9, 3, 16)
    assert_same(compiled(x), rotate(x, TURNS))
    assert len(compiled.kernels) == 1


def test_turns_that_are_an_input_may_be_conjugated():
    x = torch.randn(2, 5, 3, 16).bfloat16()
    assert_same(check(rotate, x, TURNS)(x, TURNS.conj()), rotate(x, TURNS.conj()))


def test_arithmetic_with_numbers_and_real_tensors():
    def mixed(length, angle):
        z = torch.polar(length, angle) * 0.5 + torch.exp(1j * angle[0]).conj()
        z = torch.cat([-z / 3, torch.complex(angle, length) * length - (2 + 1j)]).t()
        return torch.view_as_real(z.to(torch.complex128)), z.real + 1, z.imag * 2

    check(mixed, torch.rand(4, 5), torch.randn(4, 5), rtol=1e-5, atol=1e-6)


def test_other_ops_stay_in_pytorch_and_a_view_of_an_input_stays_one():
    def filtered(x, z):
        product = torch.fft.fft(x) * z
        return product.real * 2, torch.fft.ifft(product), torch.view_as_real(z)

    args = torch.randn(64, 8), TURNS.clone()
    compiled = check(filtered, *args, fallback=True, rtol=1e-5, atol=1e-5)
    assert compiled(*args)[2].data_ptr() == args[1].data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize("is_computed", [False, True])
def test_gradients(is_computed):
    def loss(x, angles):
        return (
            rotate(x, torch.polar(torch.ones(5, 8), angles) if is_computed else TURNS).sin().sum()
        )

    compiled = torch.compile(loss, backend="mlirpipe", options={"fallback": False})
    x, angles = torch.randn(2, 5, 3, 16, requires_grad=True), torch.randn(5, 8)
    assert_same(*(torch.autograd.grad(each(x, angles), x) for each in (compiled, loss)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama4Text", "DeepseekV2"])
def test_models(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
    own = {
        "Llama4Text": {"head_dim": 16, "moe_layers": [], "intermediate_size_mlp": 32},
        "DeepseekV2": {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16},
    }
    config = getattr(transformers, f"{family}Config")(**sizes, **own[family])
    model = transformers.AutoModel.from_config(config).eval()
    compiled = check(model, torch.randint(50, (2, 7)), rtol=1e-4, atol=1e-5)
    tokens = torch.randint(50, (2, 12))
    with torch.no_grad():
        assert_same(compiled(tokens), model(tokens), rtol=1e-4, atol=1e-5)
