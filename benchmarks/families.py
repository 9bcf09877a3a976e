"""Twenty architectures of different families, built from their configs with seeded weights.

No default schedule was fitted to the last five.
"""

import models
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


def _convolutions(inputs: int, outputs: int) -> nn.Module:
    layers = (
        (nn.Conv2d(width, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())
        for width in (inputs, outputs)
    )
    return nn.Sequential(*(layer for each in layers for layer in each))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_convolutions, (3, 32, 64, 128), (32, 64, 128, 256)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (128, 64, 32))
        self.up = nn.ModuleList(_convolutions(2 * n, n) for n in (128, 64, 32))
        self.head = nn.Conv2d(32, 5, 1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return (self.head(x),)


class DenseNet(nn.Module):
    """Each layer reads the concatenation of all those before it in its block."""

    def __init__(self, growth: int = 32, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 7, 2, 3), nn.MaxPool2d(3, 2, 1))
        self.blocks, self.transitions = nn.ModuleList(), nn.ModuleList()
        for depth in (4, 6, 8):
            self.blocks.append(
                nn.ModuleList(
                    nn.Sequential(self._unit(n, 4 * growth, 1), self._unit(4 * growth, growth, 3))
                    for n in range(width, width + depth * growth, growth)
                )
            )
            total, width = width + depth * growth, (width + depth * growth) // 2
            self.transitions.append(nn.Sequential(self._unit(total, width, 1), nn.AvgPool2d(2)))

    @staticmethod
    def _unit(inputs: int, outputs: int, size: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), convolution)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        x = self.stem(x)
        for block, transition in zip(self.blocks, self.transitions, strict=True):
            features = [x]
            for layer in block:
                features.append(layer(torch.cat(features, 1)))
            x = transition(torch.cat(features, 1))
        return (x,)


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], **options: object) -> None:
        super().__init__()
        self.embed, self.layers = nn.Embedding(1000, 256), kind(256, 256, 2, **options)

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.layers(self.embed(ids))[0],)


class Recommender(nn.Module):
    """As DLRM: bags of embeddings, and the dot products of each pair."""

    def __init__(self, tables: int = 12) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(20_000, 64, mode="sum") for _ in range(tables))
        self.register_buffer("pairs", torch.triu_indices(tables, tables, 1))
        widths = (self.pairs.shape[1], 512, 256, 1)
        self.top = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor]:
        vectors = torch.stack([bag(each) for bag, each in zip(self.bags, ids, strict=True)], 1)
        x = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]] / 64
        for layer in self.top:
            x = layer(x.relu())
        return (x.sigmoid(),)


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.model(x)[0],)


def _whisper_encoder() -> nn.Module:
    return hf.WhisperModel(hf.WhisperConfig()).encoder


_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
_IMAGE, _TEXT, _AUDIO = (1, 3, 224, 224), (1, 128), (1, 32_000)
# A model, the shape of its input, and whether that holds ids.
_FAMILIES = {
    "swin": (lambda: hf.SwinModel(hf.SwinConfig()), _IMAGE, False),
    "pvt": (lambda: hf.PvtModel(hf.PvtConfig()), _IMAGE, False),
    "poolformer": (lambda: hf.PoolFormerModel(hf.PoolFormerConfig()), _IMAGE, False),
    "mobilevit": (lambda: hf.MobileViTModel(hf.MobileViTConfig()), (1, 3, 256, 256), False),
    "segformer": (
        lambda: hf.SegformerForSemanticSegmentation(hf.SegformerConfig()),
        (1, 3, 384, 384),
        False,
    ),
    "yolos": (
        lambda: hf.YolosForObjectDetection(hf.YolosConfig(**_SMALL, num_hidden_layers=6)),
        (1, 3, 320, 416),
        False,
    ),
    "unet": (UNet, (1, 3, 128, 160), False),
    "densenet": (DenseNet, _IMAGE, False),
    "wav2vec2": (lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=4)), _AUDIO, False),
    "whisper_encoder": (_whisper_encoder, (1, 80, 3000), False),
    "lstm": (lambda: Recurrent(nn.LSTM), (35, 8), True),
    "recommender": (Recommender, (12, 256, 20), True),
    "deberta": (
        lambda: hf.DebertaV2Model(
            hf.DebertaV2Config(
                **_SMALL, num_hidden_layers=6, relative_attention=True, pos_att_type=["c2p", "p2c"]
            )
        ),
        _TEXT,
        True,
    ),
    "mpnet": (lambda: hf.MPNetModel(hf.MPNetConfig(num_hidden_layers=4)), (4, 50), True),
    "convbert": (lambda: hf.ConvBertModel(hf.ConvBertConfig(num_hidden_layers=4)), _TEXT, True),
    "focalnet": (lambda: hf.FocalNetModel(hf.FocalNetConfig()), _IMAGE, False),
    "deeplab": (
        lambda: hf.MobileNetV2ForSemanticSegmentation(hf.MobileNetV2Config(output_stride=16)),
        (1, 3, 321, 321),
        False,
    ),
    "conformer": (
        lambda: hf.Wav2Vec2ConformerModel(hf.Wav2Vec2ConformerConfig(num_hidden_layers=2)),
        _AUDIO,
        False,
    ),
    "gru": (lambda: Recurrent(nn.GRU, bidirectional=True), (20, 16), True),
    "albert": (lambda: hf.AlbertModel(hf.AlbertConfig(**_SMALL)), (2, 90), True),
}
NAMES = tuple(_FAMILIES)
HELD_OUT = NAMES[-5:]


def build(name: str) -> models.Case:
    torch.manual_seed(0)
    make, shape, takes_ids = _FAMILIES[name]
    model = _FirstOutput(make()).requires_grad_(False).eval()
    example = torch.randint(3, 1000, shape) if takes_ids else torch.randn(shape)
    models.calibrate(model, lambda: torch.randn(2, *shape[1:]))
    return models.Case(name, model.eval(), (example,))
