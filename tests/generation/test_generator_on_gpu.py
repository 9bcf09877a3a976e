"""Generators for a GPU, in the emulator."""

import pytest
import torch
from small import VOCABULARY, model_of, padded, prompt, same_logits, same_tokens

import mlirpipe
from mlirpipe.errors import OutOfRangeError
from mlirpipe.runtime.gpu import generating
from mlirpipe.runtime.gpu.emulator import driver

pytestmark = pytest.mark.slow


def emulated(kind):
    model = model_of(kind)
    return model, mlirpipe.compile_generator(model, target="sm_80", emulate=True)


def test_a_step_is_one_replayed_graph(monkeypatch, tmp_path):
    model, generator = emulated("mistral")
    graphs, launch = [], driver._Graph.launch
    monkeypatch.setattr(driver._Graph, "launch", lambda *x: (graphs.append(x[0]), launch(*x)))
    first = same_logits(model, generator, prompt(7), max_new_tokens=5)
    (plan,) = generator._saved.levels[0][0].plans
    assert graphs == graphs[:1] * 3 and len(graphs[0].calls) >= len(plan.steps)
    with pytest.raises(OutOfRangeError):
        generator.generate([[VOCABULARY]])
    assert not generator.profile(prompt(3)).step.measured
    monkeypatch.setattr(generating, "_BLOCK", 4)
    generator.save(tmp_path / "model.mlp")
    loaded = mlirpipe.load(tmp_path / "model.mlp", emulate=True)
    for tokens in (first[:, :3], torch.cat([first[:, :4], prompt(5)], 1)):
        same_logits(model, loaded, tokens.clamp(min=3), max_new_tokens=2)


@pytest.mark.parametrize("kind", ["lfm2", "t5"])
def test_rows_finish_apart(kind):
    model, generator = emulated(kind)
    inputs = padded(3, 1, 2, side="right" if kind == "t5" else "left")
    free = same_logits(model, generator, **inputs, max_new_tokens=3)
    keywords = {"eos_token_id": free[0, -3].item(), "max_new_tokens": 3}
    same_tokens(model, generator, **inputs, **keywords)
