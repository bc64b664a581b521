"""A classifier of scikit-learn's digits that stands up to small changes of every pixel.

Plain, Jacobian-penalised and adversarial training are compared under the same attack.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import gradgrad as gg

EPSILON = 0.1  # Pixels run from 0 to 1.


def plain(model, x, labels):
    return F.cross_entropy(model(x), labels)


def jacobian_penalised(model, x, labels):
    return plain(model, x, labels) + 0.01 * gg.losses.jacobian_penalty(model, x, samples=1)


def adversarial(model, x, labels):
    clean, perturbed = gg.losses.adversarial(
        lambda: plain(model, x, labels), x, EPSILON, norm=math.inf, steps=2
    )
    return 0.25 * clean + 0.75 * perturbed


def train(method, x, labels, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    loss = gg.compile(partial(method, model))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=method.__name__):
        rows = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        loss(x[rows], labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model


def attack(model, x, labels, steps=20):
    """Projected gradient ascent, written apart from the defence and given more steps."""
    uphill, moved = gg.grad(partial(plain, model), detach=True), x
    for _ in range(steps):
        moved = moved + EPSILON / 4 * uphill(moved, labels).sign()
        moved = moved.clamp(x - EPSILON, x + EPSILON).clamp(0, 1)
    return moved


def main(steps=1_500):
    pixels, digits = load_digits(return_X_y=True)
    x, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    seen, unseen = order[:1_300], order[1_300:]
    results = {}
    for method in (plain, jacobian_penalised, adversarial):
        model = train(method, x[seen], labels[seen], steps)
        results[method.__name__] = [
            (model(images).argmax(1) == labels[unseen]).float().mean().item()
            for images in (x[unseen], attack(model, x[unseen], labels[unseen]))
        ]
    print(f"Accuracy on {len(unseen)} held-out digits; the attack moves each pixel by {EPSILON}.")
    for name, (clean, attacked) in results.items():
        print(f"{name:18} clean {clean:.1%}, attacked {attacked:.1%}")
    return results


if __name__ == "__main__":
    main()
