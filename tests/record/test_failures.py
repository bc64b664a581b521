"""A call that fails on its data fails where the user's code can catch it."""

import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from tests.compile.helpers import network, penalty, points

RISKY = {
    "cholesky": lambda a, bad: torch.linalg.cholesky(a - 9 * bad * a),
    "inverse": lambda a, bad: torch.linalg.inv(a * (not bad)),
    "solve": lambda a, bad: torch.linalg.solve(a * (not bad), a),
    "checked": lambda a, bad: torch.linalg.cholesky_ex(a - 9 * bad * a, check_errors=True)[0],
    "index": lambda a, bad: a[torch.tensor([9 * bad])],
    "gather": lambda a, bad: a.gather(0, torch.tensor([[9 * bad]])),
    "embedding": lambda a, bad: F.embedding(torch.tensor([-1 * bad]), a),
    "label": lambda a, bad: F.cross_entropy(a, torch.tensor([0, 9 * bad])),
}
WAYS = {"block": gg.compiling(), "function": gg.compile}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RISKY)
def test_it_is_caught_even_if_the_result_is_never_used(name, way):
    w = torch.eye(2, requires_grad=True)

    def fails(bad):
        try:
            RISKY[name](w * 2, bad)
        except (RuntimeError, IndexError):
            return True
        return False

    pattern = [False, False, False, True, False]
    assert [*map(WAYS[way](fails), pattern)] == pattern


def test_a_compiled_function_raises_for_its_caller_to_catch():
    def total(a):
        torch.linalg.cholesky(a * 2)
        return a.sum()

    compiled = gg.compile(total)
    assert [compiled(torch.eye(2)).item() for _ in range(3)] == [2, 2, 2]
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(-torch.eye(2))


def test_the_function_of_an_operator_can_catch_it():
    def guarded(a):
        try:
            return torch.linalg.cholesky(a).sum()
        except torch.linalg.LinAlgError:
            return 3 * a.sum()

    with gg.compiling():
        assert gg.grad(guarded)(-torch.eye(2)).tolist() == [[3, 3], [3, 3]]


def test_a_computed_index_that_fails_ahead_of_batch_norm_costs_one_step():
    model, failed = network(torch.nn.BatchNorm1d(5), torch.nn.Tanh()), []
    w = torch.zeros(6, requires_grad=True)
    with gg.compiling():
        for step in range(8):
            try:
                rows = (w + (99 if step == 4 else 1)).long()
                (model((points() + w[:, None])[rows] + points()).sum()).backward()
                penalty(model, points()).backward()
            except IndexError:
                failed.append(step)
    assert failed == [4]
    assert model[1].running_mean.isfinite().all()
