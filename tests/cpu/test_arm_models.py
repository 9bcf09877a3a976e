"""Whole models and a generator for Arm, under qemu."""

import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from generation.small import model_of, prompt
from models import calibrate
from under_qemu import CPUS, linked, needs_qemu, qemu, results_of

import mlirpipe

pytestmark = [needs_qemu, pytest.mark.slow]
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 1, "vocab_size": 100}
CONFIGS = {
    "resnet": lambda: hf.ResNetConfig(embedding_size=32, depths=[1], hidden_sizes=[128]),
    "mobilenet": lambda: hf.MobileNetV2Config(depth_multiplier=0.25),
    "bert": lambda: hf.BertConfig(**_SIZES),
    "gpt2": lambda: hf.GPT2Config(n_embd=64, n_head=2, n_layer=1, vocab_size=100, use_cache=False),
    "vit": lambda: hf.ViTConfig(**_SIZES, image_size=40, patch_size=8),
    "llama": lambda: hf.LlamaConfig(**_SIZES, num_key_value_heads=1, use_cache=False),
}


class Hidden(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = hf.AutoModel.from_config(CONFIGS[name]()).requires_grad_(False)
        if name == "mobilenet":  # Its first three blocks have every kind of layer.
            self.model = torch.nn.Sequential(self.model.conv_stem, *self.model.layer[:2])
        calibrate(self.model, lambda: torch.randn(2, 3, 40, 40))

    def forward(self, x):
        result = self.model(x)
        return getattr(result, "last_hidden_state", result)


def error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def rounding_as_for(target):
    """The host's pipeline. Which layers int8 gives to bf16 depends on the target's instructions."""
    default, stage = mlirpipe.Pipeline.default, "mlirpipe-quantize"
    return default("cpu").replace(stage, default(target)[stage])


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("quantize", ["none", "bf16", "int8", "int4"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_with_run_time_sizes_is_as_close_as_on_the_host(name, quantize, target, tmp_path):
    model, auto = Hidden(name).eval(), torch.export.Dim.AUTO
    if name in ("bert", "gpt2", "llama"):
        calls, sizes = [(torch.randint(100, (2, n)),) for n in (9, 2, 31)], {1: auto}
    else:
        calls, sizes = [(torch.randn(n, 3, 40, 40),) for n in (2, 3)], {0: auto}
    options = {"quantize": quantize, "dynamic_shapes": (sizes,), "fallback": False}
    compiled = mlirpipe.compile(model, calls[0], target=target, **options)
    options["pipeline"] = rounding_as_for(target)
    on_host = None if quantize == "none" else mlirpipe.compile(model, calls[0], **options)
    for (actual,), call in zip(results_of(compiled, target, calls, tmp_path), calls, strict=True):
        expected = model(*call)
        assert error(actual, expected) <= (
            1.5 * error(on_host(*call), expected) if on_host else 3e-6
        )


@pytest.mark.parametrize("target", CPUS)
def test_a_generator_gives_transformers_tokens(target, tmp_path):
    model, tokens = model_of("llama", num_hidden_layers=1), prompt(37)
    example = Path(__file__).parents[2] / "examples" / "c" / "generate.c"
    generator = mlirpipe.compile_generator(model, target=target)
    program = linked(generator, tmp_path, source=example, fences=[])
    command = [*qemu(target), program.path, program.weights, *map(str, tokens[0].tolist())]
    want = model.generate(tokens, max_new_tokens=32, repetition_penalty=1.25)
    assert list(map(int, subprocess.check_output(command).split())) == want[0, 37:].tolist()
