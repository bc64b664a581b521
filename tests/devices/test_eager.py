"""What goes wrong only off the CPU: PyTorch takes other branches there, on other threads."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import gradgrad as gg
from gradgrad._diagnose.audit import LAYERS, verdicts
from gradgrad._diagnose.differences import every_mix
from gradgrad._torch import history
from gradgrad.errors import DerivativeError
from tests.devices import mock
from tests.devices.helpers import penalty


def test_adversarial_refuses_a_hidden_read_under_an_inner_derivative(device):
    w, x = torch.randn(2, 4, 3, device=device)
    w.requires_grad_()
    scripted = torch.jit.trace(torch.square, w)
    for _ in range(3000):
        w.neg()  # Earlier training puts this thread's count of nodes ahead of the device's.
    with pytest.raises(DerivativeError, match="cannot be moved"):
        gg.losses.adversarial(lambda: penalty(lambda x: (scripted(w) + w) * x, x), w, 0.1)


def test_adversarial_shares_dropout_masks(device):
    x = torch.randn(4, 50, device=device)
    torch.testing.assert_close(*gg.losses.adversarial(lambda: F.dropout(x).sum(), x, 1e-9))


def test_dropout_has_second_derivatives(device):
    gg.check_derivatives(lambda x: F.dropout(x.sin()), torch.randn(9, device=device), order=1)
    x = torch.rand(40, device=device) + 1
    slope, curvature = gg.jvp(gg.grad(lambda x: F.dropout(x).square().sum()), (x,), (x,))
    torch.testing.assert_close(curvature, slope)
    torch.testing.assert_close(slope, 8 * x * (slope != 0))


def test_check_derivatives_under_a_default_device(device):
    with torch.device(device), pytest.raises(DerivativeError, match="is wrong"):
        gg.check_derivatives(torch.sin, torch.randn(3), order=2)
        gg.check_derivatives(lambda x: x * x.detach(), torch.randn(3), order=1)


def test_check_derivatives_holds_every_generator_and_leaves_it(two_gpus):
    torch.manual_seed(5)
    before = [generator.get_state() for generator in torch.cuda.default_generators]
    args = [torch.randn(3).to(gpu) for gpu in two_gpus]
    gg.check_derivatives(lambda *xs: [x.sin() * torch.rand_like(x) for x in xs], args, order=2)
    torch.testing.assert_close([g.get_state() for g in torch.cuda.default_generators], before)


def test_check_derivatives_says_that_it_needs_float64(cuda):
    if not mock.is_installed():
        pytest.skip("only the mock can lack float64")
    with mock.without_float64(), pytest.raises(ValueError, match="Check on the CPU"):
        gg.check_derivatives(torch.sin, torch.randn(3, device=cuda))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "grid_sample"])
def test_layers_that_cudnn_takes_over_pass_the_audit(name, cuda):
    with gg.higher_order():
        found = verdicts(LAYERS[name], cuda, every_mix(2))
    assert [verdict for verdict in found if verdict.status != "right"] == []


def test_a_recurrent_layer_takes_other_weights_under_a_transform(device):
    layer, x = nn.GRU(3, 4).to(device), torch.randn(5, 2, 3, device=device)
    weights = dict(layer.named_parameters())
    expected = torch.autograd.grad(layer(x)[0].sum(), [*weights.values()])
    with gg.higher_order():
        found = torch.func.grad(lambda w: torch.func.functional_call(layer, w, x)[0].sum())(weights)
    torch.testing.assert_close(tuple(found.values()), expected)


def test_a_recurrent_layer_moved_inside_the_block_is_still_laid_out_for_cudnn(cuda):
    if mock.is_installed():
        pytest.skip("needs cuDNN")
    with gg.higher_order():
        layer = nn.GRU(3, 4).to(cuda)
    assert len({w.untyped_storage().data_ptr() for w in layer.parameters()}) == 1


def test_adversarial_takes_a_constant_from_an_earlier_backward_pass(cuda):
    w, count = torch.randn(4, 3, device=cuda, requires_grad=True), history.clock()

    def overtake(_):
        while history.clock() < count + 1000:
            w.neg()

    (y := w.sin()).register_hook(overtake)
    (earlier,) = torch.autograd.grad(y.sum(), w, create_graph=True)
    clean, moved = gg.losses.adversarial(lambda: (w * earlier).sum(), w, 0.1)
    torch.testing.assert_close(moved - clean, 0.1 * earlier.norm(dim=1).sum())


def test_dual_numbers_pass_through_the_gradient_of_dropout(cuda):
    x = torch.rand(40, device=cuda, requires_grad=True)
    with gg.higher_order(), forward_ad.dual_level():
        y = F.dropout(forward_ad.make_dual(x, x.detach())).square().sum()
        slope, tangent = forward_ad.unpack_dual(torch.autograd.grad(y, x)[0])
    torch.testing.assert_close(tangent, slope)


def test_taylor_mode_by_a_cpu_scalar(cuda):
    x, t = torch.rand(4, 2, device=cuda), torch.tensor(0.5)
    found = gg.taylor(lambda t: (t * x).sin(), t, torch.ones(()), 2)
    torch.testing.assert_close(found[1:], (x * (t * x).cos(), -x * x * (t * x).sin()))


def test_check_without_float64(cuda):
    if not mock.is_installed():
        pytest.skip("only the mock can lack float64")
    w, x = torch.randn(3, device=cuda, requires_grad=True), torch.randn(3, device=cuda)
    with mock.without_float64():
        report = gg.check(lambda: penalty(lambda x: w * x, x))
    assert report.ok
    assert "float64" in str(report)
