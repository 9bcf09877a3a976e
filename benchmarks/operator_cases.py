"""Single operators and small fused programs, with varied shapes and strides.

Each case is a function that returns a model and its arguments.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

R = torch.randn
CASES = {}


def case(name, model, *makers):
    """A maker is a shape, or a function that gives a tensor. A layer comes as a `partial`."""

    def make():
        is_layer = isinstance(model, partial) and isinstance(model.func, type)
        args = [maker() if callable(maker) else R(maker) for maker in makers]
        return model().eval() if is_layer else model, *args

    CASES[name] = make


def positive(*shape):
    return lambda: torch.rand(shape) + 0.1


def transposed(rows, columns):
    return lambda: R(columns, rows).T


def channels_last(*shape):
    return lambda: R(shape).contiguous(memory_format=torch.channels_last)


def indices(limit, *shape):
    return lambda: torch.randint(limit, shape)


def mask(*shape):
    return lambda: torch.rand(shape) > 0.3


def heads(batch, count, length, size):
    return lambda: R(batch, length, count, size).transpose(1, 2)


_SHAPES = [(512, 1000), (3, 257, 771), (700_001,), (16, 33, 31, 29)]
_ACTIVATIONS = "relu gelu silu mish softplus elu selu celu hardswish hardsigmoid leaky_relu"
for _n, _name in enumerate(f"{_ACTIVATIONS} softsign logsigmoid tanhshrink hardshrink glu".split()):
    case(_name, getattr(F, _name), (512, 1000) if _name == "glu" else _SHAPES[_n % 4])
_OF_ANY = "exp expm1 sin cos tan atan sinh tanh sigmoid erf erfc floor round sign frac square"
for _n, _name in enumerate(_OF_ANY.split()):
    case(_name, getattr(torch, _name), _SHAPES[_n % 4])
_OF_POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal asinh"
for _n, _name in enumerate(_OF_POSITIVE.split()):
    case(_name, getattr(torch, _name), positive(*_SHAPES[_n % 4]))
case("pow", torch.pow, positive(512, 1000), (512, 1000))
case("atan2", torch.atan2, (512, 1000), (512, 1000))
case("remainder", torch.remainder, (512, 1000), positive(512, 1000))
case("logaddexp", torch.logaddexp, (512, 1000), (1000,))
case("add, transposed", torch.add, (1024, 1024), transposed(1024, 1024))
case("mul, outer", torch.mul, (1000, 1), (1, 777))
case("div by a column", torch.div, (50_000, 13), positive(50_000, 1))
case("where", torch.where, mask(512, 1000), (512, 1000), (1000,))
case("masked_fill", lambda x, m: x.masked_fill(m, 0), (8, 12, 128, 128), mask(8, 1, 1, 128))
case("compare", lambda x, y: (x > y) & (x < 1), (512, 1000), (512, 1000))
case("lerp", torch.lerp, (512, 1000), (512, 1000), (512, 1))
case("clamp", lambda x: x.clamp(-1, 1), (3, 257, 771))
case("to bf16", lambda x: x.bfloat16(), (512, 2000))
case("to f16", lambda x: x.half(), (512, 2000))
case("from uint8", lambda x: x.float() / 255, lambda: torch.randint(256, (3, 720, 1280)).byte())
case("integer arithmetic", lambda x: (x * 7 + 3) % 11, indices(1000, 512, 1000))
case("every other column", lambda x: x[:, ::2] + x[:, 1::2], (512, 2000))

for _name in ("sum", "mean", "amax", "argmax", "var", "logsumexp"):
    _reduce = getattr(torch, _name)
    case(f"{_name} of rows", partial(_reduce, dim=1), (2048, 500))
    case(f"{_name} of columns", partial(_reduce, dim=0), (2048, 500))
case("sum of everything", torch.sum, (3, 1000, 777))
case("max of everything", torch.max, (3, 1000, 777))
case("argmax of logits", partial(torch.argmax, dim=-1), (4, 150_000))
case("norm of everything", torch.norm, (2_000_000,))
case("sum of short rows", partial(torch.sum, dim=1), (200_000, 3))
case("sum of a middle dim", partial(torch.sum, dim=1), (64, 100, 150))
case("mean of channels", partial(torch.mean, dim=(0, 2, 3)), (16, 64, 28, 28))
case("any of rows", partial(torch.any, dim=1), lambda: torch.rand(2048, 500) > 0.999)
case("prod of rows", partial(torch.prod, dim=1), positive(8192, 60))
case("cumsum of rows", partial(torch.cumsum, dim=1), (256, 3000))
case("cumsum of columns", partial(torch.cumsum, dim=0), (1000, 512))
case("cumprod", partial(torch.cumprod, dim=1), positive(8192, 50))
case("topk", lambda x: x.topk(8).values, (256, 4000))
case("sort", lambda x: x.sort().values, (256, 500))

case("softmax", partial(F.softmax, dim=-1), (1024, 1000))
case("softmax of short rows", partial(F.softmax, dim=-1), (60_000, 9))
case("softmax of channels", partial(F.softmax, dim=1), (2, 21, 128, 128))
case("softmax of logits", partial(F.softmax, dim=-1), (4, 150_000))
case("log_softmax", partial(F.log_softmax, dim=-1), (256, 5003))
case("layer_norm", partial(nn.LayerNorm, 768), (8, 197, 768))
case("layer_norm, narrow", partial(nn.LayerNorm, 24), (30_000, 24))
case("rms_norm", partial(nn.RMSNorm, 2048), (300, 2048))
case("group_norm", partial(nn.GroupNorm, 32, 320), (2, 320, 32, 32))
case("group_norm, channels last", partial(nn.GroupNorm, 8, 128), channels_last(2, 128, 48, 48))
case("instance_norm", partial(nn.InstanceNorm2d, 32, affine=True), (1, 32, 150, 150))
case("batch_norm", partial(nn.BatchNorm2d, 64), (8, 64, 56, 56))
case("normalize", F.normalize, (2000, 384))
case("cosine_similarity", F.cosine_similarity, (2000, 384), (2000, 384))
case("cross_entropy", F.cross_entropy, (512, 5003), indices(5003, 512))
case("mse_loss", F.mse_loss, (512, 2000), (512, 2000))
case("smooth_l1_loss", F.smooth_l1_loss, (512, 2000), (512, 2000))
case("binary_cross_entropy", F.binary_cross_entropy_with_logits, (512, 1000), positive(512, 1000))

case("linear, one row", partial(nn.Linear, 2048, 4096), (1, 2048))
case("linear, five rows", partial(nn.Linear, 1024, 3000), (5, 1024))
case("linear, long K", partial(nn.Linear, 9216, 256), (100, 9216))
case("linear, to one", partial(nn.Linear, 512, 1), (4000, 512))
case("linear, to ten", partial(nn.Linear, 784, 10), (2000, 784))
case("linear, from three", partial(nn.Linear, 3, 128), (10_000, 3))
case("matmul", torch.matmul, (500, 700), (700, 900))
case("matmul, TN", torch.matmul, transposed(512, 1024), (1024, 512))
case("matmul, NT", torch.matmul, (512, 1024), transposed(1024, 512))
case("matmul, TT", torch.matmul, transposed(512, 1024), transposed(1024, 512))
case("matmul, few results", torch.matmul, (20, 100_000), (100_000, 30))
case("matmul, few rows", torch.matmul, (4, 2048), (2048, 2048))
case("matvec", torch.mv, (2000, 3000), (3000,))
case("vecmat", torch.matmul, (3000,), (3000, 2000))
case("dot", torch.dot, (2_000_000,), (2_000_000,))
case("bmm", torch.bmm, (48, 100, 64), (48, 64, 100))
case("bmm of tiny matrices", torch.bmm, (20_000, 4, 4), (20_000, 4, 4))
case("bmm, NT", lambda a, b: a @ b.mT, (64, 27, 128), (64, 27, 128))
case("einsum", partial(torch.einsum, "bhwc,hkc->bhwk"), (12, 14, 14, 64), (14, 14, 64))
case("bilinear", partial(nn.Bilinear, 64, 48, 32), (200, 64), (200, 48))
case("matmul in f64", lambda a, b: a.double() @ b.double(), (400, 400), (400, 400))
case("cdist", torch.cdist, (600, 64), (700, 64))

case("conv 3x3", partial(nn.Conv2d, 64, 64, 3, padding=1), (1, 64, 56, 56))
case("conv 3x3, odd channels", partial(nn.Conv2d, 35, 51, 3), (2, 35, 41, 39))
case("conv 3x3, to three", partial(nn.Conv2d, 64, 3, 3, padding=1), (1, 64, 128, 128))
case("conv 1x1", partial(nn.Conv2d, 256, 64, 1), (2, 256, 56, 56))
case("conv 1x1, channels last", partial(nn.Conv2d, 96, 24, 1), channels_last(4, 96, 56, 56))
case("conv 7x7, stride 2", partial(nn.Conv2d, 3, 64, 7, 2, 3), (1, 3, 224, 224))
case("conv of patches", partial(nn.Conv2d, 3, 384, 16, 16), (2, 3, 224, 224))
case("conv, dilated", partial(nn.Conv2d, 128, 128, 3, padding=6, dilation=6), (1, 128, 33, 33))
case("conv, grouped", partial(nn.Conv2d, 128, 128, 3, padding=1, groups=32), (2, 128, 28, 28))
case("conv, depthwise", partial(nn.Conv2d, 96, 96, 3, padding=1, groups=96), (2, 96, 56, 56))
case(
    "conv, depthwise 7x7", partial(nn.Conv2d, 96, 96, 7, 1, 3, 1, 96), channels_last(1, 96, 56, 56)
)
case("conv1d", partial(nn.Conv1d, 80, 256, 3, padding=1), (1, 80, 1500))
case("conv1d of a waveform", partial(nn.Conv1d, 1, 256, 10, 5), (1, 1, 16_000))
case("conv1d, depthwise", partial(nn.Conv1d, 256, 256, 31, padding=15, groups=256), (2, 256, 400))
case("conv3d", partial(nn.Conv3d, 16, 32, 3, padding=1), (1, 16, 12, 28, 28))
case("conv_transpose1d", partial(nn.ConvTranspose1d, 128, 64, 16, 8, 4), (1, 128, 400))
case("conv_transpose2d, 2x2", partial(nn.ConvTranspose2d, 128, 64, 2, 2), (1, 128, 48, 48))
case("conv_transpose2d, 4x4", partial(nn.ConvTranspose2d, 64, 32, 4, 2, 1), (2, 64, 32, 32))
case("max_pool2d", partial(nn.MaxPool2d, 3, 2, 1), (2, 64, 112, 112))
case("max_pool2d, channels last", partial(nn.MaxPool2d, 2), channels_last(2, 64, 112, 112))
case("max_pool1d", partial(nn.MaxPool1d, 4), (16, 64, 2000))
case("avg_pool2d", partial(nn.AvgPool2d, 3, 1, 1), (2, 192, 35, 35))
case("avg_pool3d", partial(nn.AvgPool3d, 2), (1, 32, 16, 56, 56))
case("adaptive_avg_pool2d", partial(nn.AdaptiveAvgPool2d, 6), (2, 256, 45, 45))
case("global pooling", partial(nn.AdaptiveAvgPool2d, 1), (16, 1280, 7, 7))

for _mode in ("nearest", "bilinear", "bicubic"):
    case(f"{_mode} x2", partial(F.interpolate, scale_factor=2, mode=_mode), (1, 32, 80, 80))
_RESIZE = partial(F.interpolate, size=(128, 128), mode="bilinear")
case("bilinear, channels last", _RESIZE, channels_last(1, 128, 37, 37))
case("bilinear, shrinking", _RESIZE, (4, 3, 480, 640))
case("grid_sample", partial(F.grid_sample, align_corners=False), (2, 32, 64, 64), (2, 50, 50, 2))
case("pixel_shuffle", partial(nn.PixelShuffle, 2), (1, 128, 80, 80))
case("pixel_unshuffle", partial(nn.PixelUnshuffle, 2), (2, 16, 160, 160))
case("unfold", partial(nn.Unfold, 3, padding=1), (1, 32, 56, 56))
case("transpose", lambda x: x.T.contiguous(), (1500, 1100))
case("to channels last", lambda x: x.permute(0, 2, 3, 1).contiguous(), (4, 3, 224, 224))
case("from channels last", lambda x: x.permute(0, 3, 1, 2).contiguous(), (4, 56, 56, 96))
case("split heads", lambda x: x.view(8, 128, 12, 64).transpose(1, 2).contiguous(), (8, 128, 768))
case(
    "window partition",
    lambda x: x.roll((-3, -3), (1, 2)).view(2, 8, 7, 8, 7, 96).transpose(2, 3).contiguous(),
    (2, 56, 56, 96),
)
case("cat of rows", lambda *x: torch.cat(x), (700, 500), (300, 500), (1, 500))
case("cat of channels", lambda *x: torch.cat(x, 1), *[(2, 32, 56, 56)] * 6)
case("cat of columns", lambda *x: torch.cat(x, 1), (8000, 13), (8000, 64), (8000, 27))
case("stack, last", lambda *x: torch.stack(x, -1), *[(500, 600)] * 3)
case("pad", partial(F.pad, pad=(1, 2, 3, 0)), (4, 32, 75, 75))
case("pad, reflected", partial(F.pad, pad=(3, 3, 3, 3), mode="reflect"), (4, 32, 75, 75))
case("flip", lambda x: x.flip(-1), (512, 2000))
case("tril", torch.tril, (4, 500, 500))
case("repeat", lambda x: x.repeat(3, 5), (300, 201))
case("repeat_interleave", lambda x: x.repeat_interleave(4, 1), (4, 8, 200, 64))

case("embedding", partial(nn.Embedding, 30_000, 256), indices(30_000, 16, 256))
case("embedding_bag", partial(nn.EmbeddingBag, 50_000, 64), indices(50_000, 512, 30))
case("index_select", lambda x, i: x.index_select(1, i), (500, 2000), indices(2000, 700))
case("gather", lambda x, i: x.gather(1, i), (512, 1000), indices(1000, 512, 300))
case("one_hot", lambda i: F.one_hot(i, 200).float(), indices(200, 4000))
case(
    "scatter_add",
    lambda x, i, y: x.scatter_add(1, i, y),
    (256, 999),
    indices(999, 256, 500),
    (256, 500),
)
case(
    "index_add", lambda x, i, y: x.index_add(0, i, y), (2000, 128), indices(2000, 6000), (6000, 128)
)

_ATTEND = F.scaled_dot_product_attention
case("attention", _ATTEND, *[heads(2, 12, 197, 64)] * 3)
case("attention, causal", partial(_ATTEND, is_causal=True), *[heads(1, 8, 1000, 128)] * 3)
case("attention in windows", _ATTEND, *[heads(64, 3, 49, 32)] * 3, (1, 3, 49, 49))
case("attention, padded", _ATTEND, *[heads(16, 12, 40, 32)] * 3, mask(16, 1, 1, 40))
case("attention, across", _ATTEND, heads(1, 8, 1024, 40), *[heads(1, 8, 77, 40)] * 2)
case(
    "attention, one query",
    partial(_ATTEND, enable_gqa=True),
    (1, 32, 1, 64),
    *[(1, 8, 3000, 64)] * 2,
)
case("attention, spelt out", lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, *[(16, 300, 64)] * 3)
case("multi-head attention", partial(nn.TransformerEncoderLayer, 256, 8, 1024), (100, 4, 256))
case("lstm", partial(nn.LSTM, 128, 256), (30, 8, 128))
case("gru", partial(nn.GRU, 64, 128, bidirectional=True), (20, 16, 64))


def rotary(x, cos, sin):
    left, right = x.chunk(2, -1)
    return x * cos + torch.cat([-right, left], -1) * sin


def adam_step(weight, gradient, mean, square):
    mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient * gradient, 0.001)
    return weight - 1e-3 * mean / (square.sqrt() + 1e-8), mean, square


def overlap(boxes, others):
    low = torch.maximum(boxes[:, None, :2], others[:, :2])
    high = torch.minimum(boxes[:, None, 2:], others[:, 2:])
    return (high - low).clamp(min=0).prod(-1)


case("rotary embedding", rotary, heads(2, 16, 256, 64), (256, 64), (256, 64))
case("adam step", adam_step, (500_000,), (500_000,), (500_000,), positive(500_000))
case("overlap of boxes", overlap, (800, 4), (600, 4))
case("add and norm", lambda x, y: (x + y, F.layer_norm(x + y, [768])), (1000, 768), (1000, 768))
case("gated silu", lambda x, y: F.silu(x) * y, (256, 3000), (256, 3000))
case("squeeze and excite", lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(), (4, 96, 56, 56))
case("masked mean", lambda x, m: (x * m).sum(1) / m.sum(1), (32, 128, 384), mask(32, 128, 1))
case("mean and variance", lambda x: torch.var_mean(x, 0), (4000, 256))
case("squared distances", lambda a, b: (a[:, None] - b).square().sum(-1), (300, 32), (400, 32))
