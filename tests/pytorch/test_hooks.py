from concurrent.futures import ThreadPoolExecutor

import torch

from gradgrad._torch.hooks import as_bare_leaves


def test_bare_leaves_keep_their_hooks_and_history_for_other_threads():
    w = torch.ones(2, requires_grad=True)
    y = 3 * w
    y.register_hook(lambda gradient: 10 * gradient)

    def gradient(x):
        return torch.autograd.grad(y.sum(), x, retain_graph=True, materialize_grads=True)[0][
            0
        ].item()

    def gradients():
        return [gradient(y), gradient(w)]

    with as_bare_leaves([y]), ThreadPoolExecutor(1) as other:
        assert gradients() == [1, 0]
        assert other.submit(gradients).result() == [10, 30]
    assert gradients() == [10, 30]


def test_a_hook_that_is_removed_meanwhile_stays_removed():
    w = torch.ones((), requires_grad=True)
    handle = w.register_hook(lambda gradient: 10 * gradient)
    with as_bare_leaves([w]):
        handle.remove()
    assert torch.autograd.grad(2 * w, w) == (2,)
