import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import gradgrad as gg
from gradgrad._torch.interception import dispatch_modes, function_modes
from gradgrad._torch.placeholders import clean_slate, swap, watcher


def test_a_clean_slate_sets_everything_aside_and_puts_it_back():
    def state():
        flags = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return function_modes(), dispatch_modes(), *flags

    with gg.higher_order(), FlopCounterMode(display=False), torch.no_grad(), torch.autocast("cpu"):
        before = state()
        with clean_slate():
            assert (function_modes(), dispatch_modes(), torch.is_grad_enabled()) == ([], [], True)
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32
        assert state() == before
    assert before[0]
    assert before[1]


def test_whatever_must_see_each_operator_is_noticed():
    is_watched = watcher()
    for block in (
        FlopCounterMode(display=False),
        forward_ad.dual_level(),
        torch.autograd.graph.save_on_cpu(),
        torch.inference_mode(),
    ):
        with block:
            assert is_watched()
        assert not is_watched()


def test_a_swap_moves_data_and_history_but_not_attributes():
    w = torch.ones((), requires_grad=True)
    a, b = torch.zeros(()), w * 3
    a.note = "kept"
    swap(a, b)
    assert (a.item(), a.note, b.item(), b.requires_grad) == (3, "kept", 0, False)
    assert torch.autograd.grad(a, w) == (3,)
