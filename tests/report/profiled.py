"""A model with repeated layers, fallbacks and a name that is markup."""

import torch
from torch import nn

HOSTILE = """</pre></title><script>alert("it's")</script><img src=x onerror=alert(1)> loc( é"""


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(24, 24, bias=False) for _ in range(2)))
        self.spectrum = Spectrum()
        self.add_module(HOSTILE, nn.Linear(13, 5, bias=False))

    def forward(self, x):
        return getattr(self, HOSTILE)(self.spectrum(self.layers(x)))  # The line that is linked.


X = torch.randn(9, 24)
