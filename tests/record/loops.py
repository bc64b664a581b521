"""Small training loops, drawn from a seed: reads, writes, branches, changing numbers and sizes.

A loop is a list of moves on a pool of tensors. All of its choices are made by Python's own
generator, so it makes the same ones under any block, for as long as it reads the same values.
"""

import random
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg

WIDTH = 4
MOVES = []
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.5),
    lambda weights: torch.optim.Adam(weights, 0.01, eps=1e-3),
    lambda weights: torch.optim.Adam(weights, 0.01, eps=1e-3, weight_decay=0.1, maximize=True),
    lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, amsgrad=True),
]


def move(function):
    MOVES.append(function)
    return function


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        log.append(0.0)
        ctx.log = log
        return x * 2

    @staticmethod
    def backward(ctx, g):
        ctx.log.append(1.0)
        return g * 2, None


class Step:
    """What the moves of one step share. `a` and `b` are the two tensors that a move is given."""

    def __init__(self, loop, index, x):
        self.loop, self.index, self.x = loop, index, x
        self.log, self.terms, self.later = loop.log, [], []
        self.pool = [x, loop.model.layers[0](x).tanh()]


@move
def layer(s, a, b):
    return s.loop.model.layers[1](a).tanh()


@move
def product(s, a, b):
    return (a * b).sin() + 0.5 * b


@move
def annealed(s, a, b):
    return torch.add(a * 0.9**s.index, b, alpha=1 / (s.index + 1)).clamp(max=2 + 0.1 * s.index)


@move
def by_the_step(s, a, b):
    return F.softplus(a, 1 + s.index / 7) / (s.index + 2) + F.leaky_relu(b, 0.1 * s.index)


@move
def slope(s, a, b):
    if not a.requires_grad:
        return a
    (found,) = torch.autograd.grad(a.sum(), s.x, create_graph=True, allow_unused=True)
    return b if found is None else found.tanh()


@move
def slope_by_a_result(s, a, b):
    if not a.requires_grad:
        return a
    y = s.loop.model.layers[1](a).sin()
    return torch.autograd.grad(y, a, torch.ones_like(y), create_graph=True)[0]


@move
def operator(s, a, b):
    return gg.grad(lambda x: (s.loop.model.layers[1](x).tanh() * b).sum())(a)


@move
def mapped(s, a, b):
    return torch.vmap(torch.func.grad(lambda u, v: (u.sin() * v).sum()))(a, b)


@move
def read(s, a, b):
    s.log.append(a.mean().item())
    return a


@move
def read_later(s, a, b):
    s.later.append(a.square())
    return b


@move
def read_much_later(s, a, b):
    s.loop.kept.append((a * b).detach())
    return a


@move
def branch(s, a, b):
    return a + b if a.sum() > b.sum() else a - b


@move
def by_parity(s, a, b):
    return a.cos() if s.index % 2 else b


@move
def in_place(s, a, b):
    c = a + b
    c += 0.1
    return c.mul_(0.5).relu_()


@move
def through_a_view(s, a, b):
    c = a - b
    column = c[:, 1:3]
    c[:, 1] = b[:, 0].sin()
    column.mul_(0.5)
    s.terms.append(column.sum())
    return c


@move
def into_zeros(s, a, b):
    out = torch.zeros(len(a), WIDTH, dtype=a.dtype)
    out[:, :2] = a[:, 2:]
    out[0] += b[-1]
    return out


@move
def masked(s, a, b):
    s.terms.append(a[b[:, 0] > 0].square().sum())
    c = a.clone()
    c[b > 0.5] = 0
    return c


@move
def rows(s, a, b):
    split = len(a) // 2
    s.terms += [a[:split].square().mean(), (b[split:, :1] - 1).abs().mean()]
    return a.reshape(len(a) * 2, -1).flip(1).view(len(a), WIDTH)


@move
def gathered(s, a, b):
    picks = torch.randint(len(a), (len(a) + 3,))
    return torch.zeros_like(a).index_add_(0, picks, b[picks]).tanh()


@move
def dropped(s, a, b):
    return F.dropout(a, 0.3) + 0.1 * torch.randn_like(b) + F.alpha_dropout(b, 0.2, True)


@move
def normed(s, a, b):
    return s.loop.model.norm(a + b).tanh()


@move
def stopped(s, a, b):
    with torch.no_grad():
        c = s.loop.model.layers[1](a)
    return c * b.detach() + a


@move
def new_leaf(s, a, b):
    leaf = (a + b).detach().requires_grad_()
    s.loop.leaves.append(leaf)
    return leaf.sin()


@move
def pure_function(s, a, b):
    return Cube.apply(a.tanh())


@move
def impure_function(s, a, b):
    s.loop.counts.append([])
    return Counted.apply(a, s.loop.counts[-1]).sin()


@move
def hooked(s, a, b):
    c = a * b
    if c.requires_grad:
        c.register_hook(lambda g: g * 1.0)
    return c


@move
def through_numpy(s, a, b):
    return a + torch.from_numpy(np.tanh(b.detach().numpy()))


@move
def refilled(s, a, b):
    shared = torch.from_numpy(s.loop.buffer)
    c = a + shared
    s.loop.buffer += 0.25
    return (c + shared).sin()


@move
def clipped_through_data(s, a, b):
    shift = s.loop.model.shift
    c = a + shift
    shift.data.mul_(0.9)
    return (c + shift).sin()


@move
def hooked_late(s, a, b):
    """The tensor is dropped, and a derivative has already passed through it."""
    c = (a * b).tanh()
    if not c.requires_grad:
        return c
    (found,) = torch.autograd.grad(c.square().sum(), c, create_graph=True)
    result = c.sin() + found
    c.register_hook(lambda g: None if g is None else -0.5 * g)
    return result


@move
def input_hooked(s, a, b):
    s.x.register_hook(lambda g: None if g is None else 2 * g)
    return a


@move
def retained(s, a, b):
    c = a.cos() * b
    if c.requires_grad:
        c.retain_grad()
        s.loop.leaves.append(c)
    return c


@move
def printed(s, a, b):
    s.log.append(float(len(repr(a.sum().round()).replace("-", ""))))
    return a


@move
def factorised(s, a, b):
    matrix = a.tanh().T @ a.tanh() + torch.eye(WIDTH) * (-99 if s.index == 4 else 1)
    try:
        return b @ torch.linalg.cholesky(matrix).tanh()
    except torch.linalg.LinAlgError:
        return b


@move
def badly_indexed(s, a, b):
    try:
        return a + b[torch.tensor([99 if s.index == 3 else 0])]
    except IndexError:
        return a


@move
def saved_weight_overwritten(s, a, b):
    weight = s.loop.model.layers[1].weight
    c = (a @ weight).sin()
    if s.index % 3 != 1:
        weight.data.mul_(0.95)
    return c


@move
def saved_buffer_refilled(s, a, b):
    c = (a * torch.from_numpy(s.loop.buffer)).sin()
    s.loop.buffer += 0.125
    return c


@move
def result_overwritten(s, a, b):
    c = (a + b).tanh()
    d = c * b
    if s.index % 2:
        c.data.mul_(0.5)
    elif s.index == 4:
        c.detach().numpy()[0] = 0.25
    return d + c


@move
def checkpointed(s, a, b):
    return checkpoint(s.loop.model.norm if s.index % 2 else torch.sin, a, use_reentrant=False)


@move
def observed(s, a, b):
    observers = {
        2: lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
        4: lambda: torch.autograd.profiler.profile(record_shapes=True),
    }
    with observers.get(s.index, nullcontext)():
        return a.sin() * b


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.norm, self.shift = nn.BatchNorm1d(WIDTH), nn.Parameter(torch.randn(WIDTH))


class Loop:
    def __init__(self, seed, misses=False):
        """With `misses`, each step from the third makes one more call, each after another move."""
        self.misses = misses
        choose = self.choose = random.Random(seed)
        torch.manual_seed(seed)
        self.model = Model().double()
        self.moves = [
            (choose.choice(MOVES), choose.random(), choose.random())
            for _ in range(choose.randint(2, 7))
        ]
        self.resizes, self.reads_first, self.twice = (choose.random() < 0.4 for _ in range(3))
        self.optimizer = choose.choice(OPTIMIZERS)(self.model.parameters())
        self.log, self.kept, self.leaves, self.counts = [], [], [], []
        self.buffer = np.zeros(WIDTH)

    def losses(self, index, x):
        step = Step(self, index, x)
        for place, (act, first, second) in enumerate(self.moves):
            if self.misses and place == index - 2:
                step.pool[-1] = step.pool[-1].atan()
            # The last tensor is mostly used, so that little of the step is dead.
            a = step.pool[-1] if first < 0.7 else step.pool[int(first * 97) % len(step.pool)]
            step.pool.append(act(step, a, step.pool[int(second * len(step.pool))]))
        fit = (step.pool[-1] * step.pool[1]).mean()
        return fit, fit + 0.1 * sum(step.terms) + step.pool[1].square().mean(), step.later

    def train(self, steps, prepare=lambda losses: losses):
        """All that can be seen of the run, step by step."""
        losses, seen = prepare(self.losses), []
        for index in range(steps):
            count = self.choose.randint(4, 12) if self.resizes else 6
            x = torch.randn(count, WIDTH, dtype=torch.float64, requires_grad=True)
            fit, loss, later = losses(index, x)
            if self.reads_first:
                self.log.append(loss.item())
            self.optimizer.zero_grad()
            if self.twice:
                fit.backward(retain_graph=True)
            loss.backward()
            self.optimizer.step()
            self.log += [loss.item(), *(each.sum().item() for each in later)]
            gradients = [x.grad, *(p.grad for p in self.model.parameters())]
            seen.append([None if g is None else g.clone() for g in gradients])
        return seen

    def outcome(self, seen):
        state = self.model.state_dict()
        leaves = [leaf.grad for leaf in self.leaves]
        return seen, self.log, self.kept, leaves, self.counts, state, torch.rand(1)
