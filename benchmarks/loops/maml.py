"""Second-order MAML in `higher`: five classes, one example of each, and two tasks an iteration."""

import higher
import torch
from torch import nn
from torch.nn.functional import cross_entropy

_WAYS, _QUERIES, _TASKS, _INNER_STEPS = 5, 3, 2, 3


def _classifier():
    layers = []
    for inputs in (1, 32, 32):
        layers += [nn.Conv2d(inputs, 32, 3), nn.BatchNorm2d(32, momentum=1)]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, _WAYS))


def make():
    torch.manual_seed(0)
    model, log = _classifier(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    shown, asked = torch.arange(_WAYS), torch.arange(_WAYS).repeat(_QUERIES)

    def learn(descent, examples, queries):
        with higher.innerloop_ctx(model, descent, copy_initial_weights=False) as (learner, inner):
            for _ in range(_INNER_STEPS):
                inner.step(cross_entropy(learner(examples), shown))
            scores = learner(queries)
        loss = cross_entropy(scores, asked)
        log.append((loss.item(), (scores.argmax(1) == asked).sum().item()))
        loss.backward()

    def train(n):
        for _ in range(n):
            ideals = torch.randn(_TASKS, _WAYS, 1, 28, 28)
            sets = [x + torch.randn_like(x) for x in (ideals, ideals[:, asked])]
            descent = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.zero_grad()
            for task in range(_TASKS):
                learn(descent, sets[0][task], sets[1][task])
            optimizer.step()

    return train, [*model.parameters()]
