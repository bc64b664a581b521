"""Train on a loss, plus the loss after the embedding matrix has moved uphill.

The move is `EPSILON` times the matrix's normalised gradient, held constant.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import gradgrad as gg

WORDS, EPSILON = 20, 1.0


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, 2)

    def forward(self, tokens):
        return self.head(self.embed(tokens).mean(1))


def sentences(count):
    """The label says which half of the vocabulary most of the words come from."""
    tokens = torch.randint(WORDS, (count, 5))
    return tokens, ((tokens < WORDS // 2).sum(1) > 2).long()


def clean_and_perturbed(model, tokens, labels):
    return gg.losses.adversarial(
        lambda: F.cross_entropy(model(tokens), labels), model.embed.weight, EPSILON, dim=(0, 1)
    )


def main(steps=500, compiled=True):
    torch.manual_seed(0)
    model, held_out = Classifier(), sentences(1_000)
    measure = partial(clean_and_perturbed, model)

    def loss(tokens, labels):
        clean, perturbed = measure(tokens, labels)
        return clean + perturbed

    loss = gg.compile(loss) if compiled else loss
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    before = measure(*held_out)
    for _ in trange(steps):
        optimizer.zero_grad()
        loss(*sentences(32)).backward()
        optimizer.step()
    after = measure(*held_out)
    for when, (clean, perturbed) in (("before", before), ("after", after)):
        print(f"{when:6} training: clean loss {clean:.3f}, perturbed loss {perturbed:.3f}")
    return before, after


if __name__ == "__main__":
    main()
