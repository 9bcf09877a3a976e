"""The six benchmark models, built from their configs with seeded weights.

The whole ResNet-50 has its real weights: with random ones, eager itself is 2e-5 from float64.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf

TOKENS, PIXELS = 128, 224


@dataclass(frozen=True)
class Case:
    """A model that takes tensors and returns a tuple of tensors, with its inputs."""

    name: str
    model: torch.nn.Module
    args: tuple[torch.Tensor, ...]


class _LastHiddenState(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.model(x).to_tuple())


def _resnet(layers: int | None) -> torch.nn.Module:
    depths = {} if layers is None else {"depths": [max(1, layers // 2)] * 4}
    return hf.ResNetModel(hf.ResNetConfig(**depths))


def _llama(layers: int | None) -> torch.nn.Module:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers or 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return hf.LlamaModel(hf.LlamaConfig(**sizes, **heads, use_cache=False))


_BUILDERS: dict[str, Callable[[int | None], torch.nn.Module]] = {
    "resnet50": _resnet,
    "mobilenet_v2": lambda _: hf.MobileNetV2Model(hf.MobileNetV2Config()),
    "bert": lambda layers: hf.BertModel(hf.BertConfig(num_hidden_layers=layers or 12)),
    "gpt2": lambda layers: hf.GPT2Model(hf.GPT2Config(n_layer=layers or 12, use_cache=False)),
    "vit": lambda layers: hf.ViTModel(hf.ViTConfig(num_hidden_layers=layers or 12)),
    "llama": _llama,
}
NAMES = tuple(_BUILDERS)
_BUILDERS["narrow_bert"] = lambda layers: hf.BertModel(
    hf.BertConfig(
        num_hidden_layers=layers, hidden_size=128, intermediate_size=512, num_attention_heads=2
    )
)

_UNSEEN: dict[str, tuple[Callable[[], torch.nn.Module], tuple[int, ...]]] = {
    "convnext": (lambda: hf.ConvNextModel(hf.ConvNextConfig()), (1, 3, 200, 168)),
    "regnet": (
        lambda: hf.RegNetModel(hf.RegNetConfig(hidden_sizes=[48, 104, 208, 440], groups_width=8)),
        (2, 3, 177, 211),
    ),
    "electra": (lambda: hf.ElectraModel(hf.ElectraConfig()), (3, 77)),
    "t5_encoder": (lambda: hf.T5EncoderModel(hf.T5Config()), (1, 203)),
}
UNSEEN = tuple(_UNSEEN)


def _example(model: torch.nn.Module, batch: int, tokens: int) -> torch.Tensor:
    if model.main_input_name == "pixel_values":
        return torch.randn(batch, 3, PIXELS, PIXELS)
    return torch.randint(0, model.config.vocab_size, (batch, tokens))


def calibrate(model: torch.nn.Module, example: Callable[[], torch.Tensor] | None = None) -> None:
    """Give batch norms the statistics of real activations, which would otherwise die out."""
    norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.uniform_(0.5, 1.0)
        norm.bias.uniform_(-0.1, 0.5)
    model.train()(example() if example else _example(model, 2, TOKENS))


def _model(name: str, layers: int | None) -> torch.nn.Module:
    torch.manual_seed(0)
    model = _BUILDERS[name](layers).requires_grad_(False)
    if name == "resnet50" and layers is None:
        model.load_state_dict(hf.ResNetModel.from_pretrained("microsoft/resnet-50").state_dict())
    else:
        calibrate(model)
    return model.eval()


def build(name: str, batch: int = 1, layers: int | None = None, tokens: int = TOKENS) -> Case:
    """`layers` makes a shallower or deeper version of all but MobileNetV2."""
    model = _model(name, layers)
    label = name if batch == 1 else f"{name}, batch {batch}"
    return Case(label, _LastHiddenState(model).eval(), (_example(model, batch, tokens),))


def build_unseen(name: str) -> Case:
    """A model that the default schedules were not developed on, with odd sizes."""
    torch.manual_seed(0)
    build_model, shape = _UNSEEN[name]
    model = build_model().requires_grad_(False)
    calibrate(model)
    example = torch.randn(shape) if len(shape) == 4 else torch.randint(0, 1000, shape)
    return Case(name, _LastHiddenState(model).eval(), (example,))
