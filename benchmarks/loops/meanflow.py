"""MeanFlow on a small diffusion Transformer.

The loss draws its times in NumPy, uses einops, makes a guidance pass under `no_grad`, and takes a
`torch.autograd.functional.jvp` with a graph.
"""

import math

import numpy as np
import torch
from einops import rearrange
from torch import nn

_WIDTH, _HEADS, _CLASSES = 64, 4, 10


def _mlp(inputs, hidden, activation):
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, _WIDTH))


def _waves(time):
    angles = 10 * time[:, None] * torch.exp(torch.arange(32) * (-math.log(1e4) / 32))
    return torch.cat([angles.cos(), angles.sin()], -1)


class _Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalise = nn.RMSNorm(_WIDTH, elementwise_affine=False)
        self.per_head = nn.ModuleList(nn.RMSNorm(_WIDTH // _HEADS) for _ in range(2))
        self.project, self.merge = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.feed = _mlp(_WIDTH, 4 * _WIDTH, nn.GELU("tanh"))
        self.modulate = nn.Sequential(nn.SiLU(), nn.Linear(_WIDTH, 6 * _WIDTH))

    def attention(self, tokens):
        heads = self.project(tokens).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        scores = self.per_head[0](query) @ self.per_head[1](key).mT * query.shape[-1] ** -0.5
        return self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))

    def forward(self, tokens, condition):
        controls = self.modulate(condition).unsqueeze(1).chunk(6, -1)
        for branch, (shift, scale, gate) in (
            (self.attention, controls[:3]),
            (self.feed, controls[3:]),
        ):
            tokens = tokens + gate * branch(self.normalise(tokens) * (1 + scale) + shift)
        return tokens


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, _WIDTH, 2, 2)
        self.positions = nn.Parameter(0.1 * torch.randn(1, 64, _WIDTH))
        self.end, self.start = (_mlp(64, _WIDTH, nn.SiLU()) for _ in range(2))
        self.classes = nn.Embedding(_CLASSES + 1, _WIDTH)
        self.layers, self.pixels = nn.ModuleList([_Layer(), _Layer()]), nn.Linear(_WIDTH, 4)

    def forward(self, image, end, start, label):
        tokens = self.patches(image).flatten(2).mT + self.positions
        condition = self.end(_waves(end)) + self.start(_waves(start)) + self.classes(label)
        for layer in self.layers:
            tokens = layer(tokens, condition)
        return rearrange(self.pixels(tokens), "n (h w) (p q) -> n 1 (h p) (w q)", h=8, p=2)


def _loss(model, images, labels):
    count = len(images)
    times = np.sort(np.random.rand(2, count).astype(np.float32), 0)
    instant = np.random.permutation(count)[: count // 2]
    times[0, instant] = times[1, instant]
    start, end = map(torch.tensor, times)
    at, since = (rearrange(time, "n -> n 1 1 1") for time in (end, start))
    noise, unlabelled = torch.randn_like(images), torch.full_like(labels, _CLASSES)
    noisy = (1 - at) * images + at * noise
    with torch.no_grad():
        guided = 2 * (noise - images) - model(noisy, end, end, unlabelled)
    labels = torch.where(torch.rand(count) < 0.1, unlabelled, labels)
    mean, change = torch.autograd.functional.jvp(
        lambda *inputs: model(*inputs, labels),
        (noisy, end, start),
        (guided, torch.ones_like(end), torch.zeros_like(start)),
        create_graph=True,
    )
    target = (guided - (at - since) * change).detach()
    errors = ((mean - target) ** 2).mean((1, 2, 3))
    return (errors / (errors + 1e-3).pow(0.5).detach()).mean(), errors.detach().mean()


def make():
    torch.manual_seed(0)
    np.random.seed(0)
    model, log = _Transformer(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.0)
    images, labels = torch.randn(256, 1, 16, 16).tanh(), torch.randint(_CLASSES, (256,))

    def train(n):
        for _ in range(n):
            batch = torch.randint(len(images), (16,))
            results = _loss(model, images[batch], labels[batch])
            results[0].backward()
            optimizer.step()
            optimizer.zero_grad()
            log.append([result.item() for result in results])

    return train, [*model.parameters()]
