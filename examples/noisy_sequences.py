"""What a gradient penalty buys a GRU on noisy inputs.

A stock `nn.GRU` reads scikit-learn's digits four pixels at a time. It is trained on clean digits,
with and without a penalty on the gradient of its scores by its inputs, and tested on noisy ones.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import gradgrad as gg

NOISE = (0.0, 0.1, 0.2, 0.3, 0.4)  # Standard deviations. Pixels run from 0 to 1.


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 64, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, sequences):
        return self.head(self.gru(sequences)[0][:, -1])


def train(x, labels, strength, steps):
    torch.manual_seed(0)
    model = Reader()

    @gg.compile
    def loss(x, labels):
        # Along a random direction among the scores, the penalty estimates that of all ten.
        scores, pull = gg.vjp(model, x)
        (slope,) = pull(torch.randn_like(scores))
        return F.cross_entropy(scores, labels) + strength * slope.square().sum((1, 2)).mean()

    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=f"penalty {strength}"):
        rows = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        loss(x[rows], labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model, x, labels, noise, repeats=10):
    torch.manual_seed(1)
    x, labels = x.repeat(repeats, 1, 1), labels.repeat(repeats)
    return (model(x + noise * torch.randn_like(x)).argmax(1) == labels).float().mean().item()


def main(steps=1_000):
    pixels, digits = load_digits(return_X_y=True)
    x, labels = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 16, 4), torch.tensor(digits)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    seen, unseen = order[:1_300], order[1_300:]
    results = {}
    for name, strength in {"plain": 0.0, "penalised": 0.002}.items():
        model = train(x[seen], labels[seen], strength, steps)
        results[name] = [accuracy(model, x[unseen], labels[unseen], noise) for noise in NOISE]
    print(f"Accuracy on {len(unseen)} held-out digits:")
    print(f"{'noise':10}" + "".join(f"{noise:8}" for noise in NOISE))
    for name, scores in results.items():
        print(f"{name:10}" + "".join(f"{score:8.1%}" for score in scores))
    return results


if __name__ == "__main__":
    main()
