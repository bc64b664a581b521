import torch

from gradgrad._effects.watchers import DispatchWatcher, Watcher


def test_a_hook_may_change_the_arguments():
    x, results = torch.tensor(2.0), []

    def doubled(func, args, kwargs):
        return (args, kwargs | {"alpha": 2}) if func is torch.add else None

    with Watcher(doubled, lambda func, args, kwargs, result: results.append(result)):
        torch.add(x, x), torch.mul(x, x)
    assert results == [6, 4]


def test_only_the_watcher_below_autograd_sees_a_backward_pass():
    x, above, below = torch.tensor(2.0, requires_grad=True), [], []
    with (
        Watcher(lambda func, *_: above.append(func)),
        DispatchWatcher(lambda op, *_: below.append(op.overloadpacket)),
    ):
        x.sin().backward()
    assert above == [torch.Tensor.sin, torch.Tensor.backward]
    assert torch.ops.aten.cos in below
