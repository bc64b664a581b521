"""WGAN-GP and R1 on a ring of eight Gaussians. Each differs from a plain GAN by one line."""

import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import gradgrad as gg

ANGLES = torch.arange(8) * math.pi / 4
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], 1)
SPREAD, NOISE, BATCH = 0.1, 8, 256


def mixture(count):
    return CENTRES[torch.randint(8, (count,))] + SPREAD * torch.randn(count, 2)


def network(inputs, outputs, width=64):
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.LeakyReLU(0.2))]
    return nn.Sequential(
        nn.Linear(inputs, width), nn.LeakyReLU(0.2), *hidden, nn.Linear(width, outputs)
    )


def wgan_gp(critic, real, fake):
    between = real.lerp(fake, torch.rand_like(real[:, :1]))
    penalty = gg.losses.gradient_penalty(critic, between, target=1.0)
    return critic(fake).mean() - critic(real).mean() + 0.1 * penalty


def r1(critic, real, fake):
    penalty, score = gg.losses.gradient_penalty(critic, real, return_output=True)
    return F.softplus(critic(fake)).mean() + F.softplus(-score).mean() + 0.05 * penalty


# The critic's loss, the generator's loss from the critic's scores, and critic steps a round.
METHODS = {
    "WGAN-GP": (wgan_gp, lambda score: -score.mean(), 3),
    "R1": (r1, lambda score: F.softplus(-score).mean(), 1),
}


def train(name, rounds):
    torch.manual_seed(0)
    judge, fool, critic_steps = METHODS[name]
    generator, critic = network(NOISE, 2), network(2, 1)
    critic_loss = gg.compile(lambda real, noise: judge(critic, real, generator(noise).detach()))
    generator_loss = gg.compile(lambda noise: fool(critic(generator(noise))))
    for_critic, for_generator = optimizers = [
        torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.9), fused=True)
        for model in (critic, generator)
    ]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, rounds) for each in optimizers]
    for _ in trange(rounds, desc=name):
        for _ in range(critic_steps):
            for_critic.zero_grad()
            critic_loss(mixture(BATCH), torch.randn(BATCH, NOISE)).backward()
            for_critic.step()
        for_generator.zero_grad()
        generator_loss(torch.randn(BATCH, NOISE)).backward()
        for_generator.step()
        for schedule in schedules:
            schedule.step()
    return generator(torch.randn(4_000, NOISE)).detach()


def quality(samples):
    """How many modes get a quarter of their share or more, and the share of samples on a mode."""
    distance, mode = torch.cdist(samples, CENTRES).min(1)
    near = distance < 3 * SPREAD
    covered = mode[near].bincount(minlength=8) >= len(samples) / 32
    return covered.sum().item(), near.float().mean().item()


def main(rounds=3_000, out="out"):
    samples = {"data": mixture(4_000)} | {name: train(name, rounds) for name in METHODS}
    results = {name: quality(points) for name, points in samples.items()}
    figure, panels = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    for panel, (name, (modes, share)) in zip(panels, results.items(), strict=True):
        title = f"{name}: {modes} of 8 modes, {share:.0%} within 3σ"
        print(title)
        panel.scatter(*samples[name].T.numpy(), s=2, alpha=0.3)
        panel.set(title=title, xlim=(-3, 3), ylim=(-3, 3), aspect="equal")
    picture = Path(out) / "gan_mixture.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    plt.close(figure)
    print(f"saved {picture}")
    return results


if __name__ == "__main__":
    main()
