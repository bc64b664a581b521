"""Seeded random programs over random shapes, with derivatives taken inside them."""

import random

import torch
import torch.nn.functional as F

EXTENTS = (1, 2, 3, 4, 5, 6, 8, 12, 17, 32, 48)
ROWS = (1, 2, 7, 16, 33, 70, 257)

UNARY = (
    torch.tanh, torch.sin, torch.sigmoid, torch.neg, torch.relu, torch.abs, torch.atan,
    F.softplus, F.silu, F.gelu, F.elu, F.leaky_relu,
    lambda x: x * 0.5 + 1, lambda x: (x * x + 1).rsqrt(), lambda x: (x * x).log1p(),
    lambda x: (-x * x).exp(), lambda x: x.tanh() ** 3, lambda x: x.clamp(-0.5, 0.7),
)  # fmt: skip
BINARY = (
    torch.add, torch.sub, lambda a, b: a * b.tanh(), lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a > 0.1, a, b), lambda a, b: a + b + a,
)  # fmt: skip


class RandomProgram:
    """Built by trying random steps on real tensors, and keeping those that fit."""

    def __init__(self, seed, dtype=torch.float64):
        self.random, self.dtype = random.Random(seed), dtype
        torch.manual_seed(seed)
        pick = self.random.choice
        features = [pick(EXTENTS) for _ in range(pick((1, 1, 1, 2, 3)))]
        self.args = [self._input(pick(ROWS), *features) for _ in range(pick((1, 2)))]
        self.steps = []
        values = [x.detach().requires_grad_() for x in self.args]
        for _ in range(self.random.randrange(6, 30)):
            recent = range(len(values))[-3:]
            reads = pick(recent), pick(pick((recent, range(len(values)))))
            x, y = (values[i] for i in reads)
            try:
                step = pick(self.KINDS)(self, x, y)
                result = step(x, y, values[0])
            except (RuntimeError, IndexError, ValueError):
                continue
            is_usable = result.dim() and result.requires_grad and 0 < result.numel() < 50_000
            if is_usable and result.abs().max() < 1e3:
                self.steps.append((step, reads))
                values.append(result)
        self.summed = sorted({len(values) - 1, *self.random.choices(range(len(values)), k=2)})

    def __call__(self, *args):
        values = list(args)
        for step, reads in self.steps:
            values.append(step(*(values[i] for i in reads), values[0]))
        loss = sum(values[i].sin().mean() for i in self.summed)
        return loss, values[len(values) // 2].detach()

    def _input(self, *shape):
        if self.random.random() < 0.3:  # strided
            return (
                torch.randn(*shape[::-1], 2, dtype=self.dtype)[..., 0]
                .permute(*range(len(shape))[::-1])
                .requires_grad_()
            )
        return torch.randn(shape, dtype=self.dtype, requires_grad=True)

    def _weight(self, *shape):
        return (torch.randn(shape, dtype=self.dtype) / shape[-1] ** 0.5).requires_grad_()

    def _axis(self, x):
        return self.random.choice([*range(x.dim()), x.dim() - 1, x.dim() - 1])

    def unary(self, x, y):
        function = self.random.choice(UNARY)
        return lambda x, *_: function(x)

    def binary(self, x, y):
        function = self.random.choice(BINARY)
        return lambda x, y, _: function(x, y)

    def scale(self, x, y):
        weight = self._weight(
            *[self.random.choice((1, n)) for n in x.shape[1:]], *[1] * (x.dim() < 2)
        )
        return lambda x, *_: x * weight

    def linear(self, x, y):
        weight = self._weight(self.random.choice(EXTENTS), x.shape[-1])
        bias = self.random.choice((None, self._weight(len(weight))))
        return self.random.choice((
            lambda x, *_: F.linear(x, weight, bias),
            lambda x, y, _: F.linear(x, weight) + F.linear(y, weight),
            lambda x, *_: F.linear(x, weight, bias).tanh() @ weight,
        ))  # fmt: skip

    def product(self, x, y):
        return self.random.choice((
            lambda x, y, _: x @ y.mT / x.shape[-1],
            lambda x, y, _: x.mT @ y / x.shape[-2],
            lambda x, y, _: (x @ y.mT).softmax(-1) @ y,
            lambda x, y, _: x[..., None] * y[..., None, :],
        ))  # fmt: skip

    def reduce(self, x, y):
        axis, keep = self._axis(x), self.random.random() < 0.6
        function = self.random.choice((torch.mean, torch.mean, torch.sum, torch.logsumexp))
        return self.random.choice((
            lambda x, *_: function(x, axis, keepdim=keep),
            lambda x, *_: x - function(x, axis, keepdim=True),
            lambda x, *_: x.log_softmax(axis),
            lambda x, *_: x / (x * x + 1).norm(dim=axis, keepdim=True),
            lambda x, *_: x + x.detach().amax(axis, keepdim=True),
        ))  # fmt: skip

    def slice(self, x, y):
        axis = self._axis(x)
        start, stride = self.random.randrange(x.shape[axis]), self.random.choice((1, 1, 2))
        index = self.random.choice((start, -1, slice(start, None, stride), slice(None, start + 1)))
        return lambda x, *_: x[(slice(None),) * axis + (index,)]

    def join(self, x, y):
        axis, function = self._axis(x), self.random.choice((torch.cat, torch.stack))
        return self.random.choice((
            lambda x, y, _: function([x, y.cos(), x], axis),
            lambda x, *_: function(x.chunk(2, axis)[::-1], axis),
        ))  # fmt: skip

    def rearrange(self, x, y):
        first, second, part = self._axis(x), self._axis(x), self.random.choice((2, 3, 4))
        return self.random.choice((
            lambda x, *_: x.transpose(first, second),
            lambda x, *_: x.flatten(min(first, second), max(first, second)),
            lambda x, *_: x.unflatten(first, (part, -1)),
            lambda x, *_: x.unsqueeze(first).expand(*x.shape[:first], part, *x.shape[first:]),
            lambda x, *_: x.reshape(-1, part),
        ))  # fmt: skip

    def index(self, x, y):
        index = torch.randint(len(x), (self.random.choice(ROWS),))
        return self.random.choice((
            lambda x, *_: x[index - 1],
            lambda x, *_: x.index_add(0, index, x.index_select(0, index).tanh()),
        ))  # fmt: skip

    def mask(self, x, y):
        axis, given = self._axis(x), torch.rand(x.shape[self._axis(x) :]) < 0.5
        return self.random.choice((
            lambda x, *_: x.masked_fill(given, 0.3),
            lambda x, *_: x * (x.detach().amax(axis, keepdim=True) > 0.1),
            lambda x, *_: x * (x > 0.1).flip(axis),
            lambda x, *_: x * ((x > 0.1) * 2 - 1).flip(axis),
            lambda x, *_: F.pad(x, (1, 2)),
        ))  # fmt: skip

    def foreign(self, x, y):
        axis = self._axis(x)
        return self.random.choice((lambda x, *_: x.flip(axis), lambda x, *_: x.cumsum(axis).tanh()))

    def derivative(self, x, y):
        return lambda x, _, first: torch.autograd.grad(x.sin().sum(), first, create_graph=True)[0]

    KINDS = (
        unary, unary, binary, binary, scale, linear, linear, linear, product, reduce, reduce,
        slice, join, rearrange, index, mask, foreign, derivative,
    )  # fmt: skip
