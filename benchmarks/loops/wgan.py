"""A convolutional WGAN-GP in the style of early PyTorch: `Variable`, `.data` and signed seeds.

An iteration is five steps of the critic, with three backward passes each, and one of the generator.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable

_BATCH = 16


def _generator():
    layers = []
    for inputs, outputs in pairwise((100, 64, 32, 16)):
        stride_and_padding = (2, 1) if layers else (1, 0)
        layers.append(nn.ConvTranspose2d(inputs, outputs, 4, *stride_and_padding))
        layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Tanh())


def _critic():
    layers = []
    for inputs, outputs in pairwise((3, 16, 32, 64)):
        layers.append(nn.Conv2d(inputs, outputs, 4, 2, 1))
        layers += [nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(64, 1, 4))


def make():
    torch.manual_seed(0)
    np.random.seed(0)
    generator, critic = _generator(), _critic()
    adam = {
        net: torch.optim.Adam(net.parameters(), 1e-4, (0.5, 0.999)) for net in (generator, critic)
    }
    images, one, log = torch.randn(256, 3, 32, 32).tanh(), torch.tensor(1.0), []

    def generate():
        return generator(Variable(torch.randn(_BATCH, 100, 1, 1)))

    def step_critic():
        critic.zero_grad()
        real = Variable(images[np.random.randint(len(images), size=_BATCH)])
        scores = [critic(real).mean()]
        scores[0].backward(-one)
        fake = generate()
        scores.append(critic(fake).mean())
        scores[1].backward(one)
        blend = torch.FloatTensor(_BATCH, 1, 1, 1).uniform_(0, 1).expand_as(real)
        between = Variable(blend * real.data + (1 - blend) * fake.data, requires_grad=True)
        verdict = critic(between)
        (slope,) = torch.autograd.grad(
            verdict, between, torch.ones(verdict.size()), create_graph=True
        )
        scores.append(10 * ((slope.norm(2, dim=1) - 1) ** 2).mean())
        scores[2].backward()
        adam[critic].step()
        log.append(" ".join(f"{score.item():.4f}" for score in scores))

    def train(n):
        for _ in range(n):
            critic.requires_grad_(True)
            for _ in range(5):
                step_critic()
            critic.requires_grad_(False)
            generator.zero_grad()
            critic(generate()).mean().backward(-one)
            adam[generator].step()

    return train, [*generator.parameters(), *critic.parameters()]
