"""Ways to get from a loss to new weights, other than one `backward()` and one `step()`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import gradgrad as gg
from tests.compile.helpers import network, penalty, points, slope


def gradients(model):
    return torch.autograd.grad(penalty(model, points()), [*model.parameters()])


def assigns_gradients(model, kept):
    for weight, gradient in zip(model.parameters(), gradients(model), strict=True):
        weight.grad = gradient


def adds_to_assigned_gradients(model, kept):
    assigns_gradients(model, kept)
    penalty(model, points()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def assigns_data(model, kept):
    for weight, gradient in zip(model.parameters(), gradients(model), strict=True):
        weight.data = weight.data - 0.01 * gradient


def steps_one_vector(model, kept):
    moved = parameters_to_vector(model.parameters()) - 0.01 * parameters_to_vector(gradients(model))
    vector_to_parameters(moved, model.parameters())


def climbs_first(model, kept):
    penalty(model, points()).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.05 * weight.grad)
    kept.append(penalty(model, points()))
    kept[-1].backward()


def estimates_curvature(model, kept):
    weights = [*model.parameters()]
    penalty(model, points()).backward(create_graph=True)
    noise = [*map(torch.randn_like, weights)]
    kept += torch.autograd.grad([weight.grad for weight in weights], weights, noise)


def goes_back_in_two_halves(model, kept):
    kept.append(model[:2](points()))
    cut = kept[-1].detach().requires_grad_()
    model[2](cut).square().mean().backward()
    kept[-1].backward(cut.grad)


def trains_a_head_on_spent_features(model, kept):
    hidden = model[:2](points())
    hidden.square().mean().backward()
    kept += torch.autograd.grad(model[2](hidden).square().sum(), hidden)
    model[2](hidden).sum().backward(inputs=[model[2].weight])


def picks_the_worst_points(model, kept):
    x = points(30).requires_grad_()
    worst = slope(model(x), x).norm(dim=1).topk(5).indices
    penalty(model, x[worst]).backward()


def rolls_back(model, kept):
    best = copy.deepcopy(model.state_dict())
    assigns_data(model, kept)
    y = model(points())
    model.load_state_dict(best)
    kept.append(y.detach())


def train(update, block):
    torch.manual_seed(0)
    model, kept = network(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with block:
        for _ in range(5):
            optimizer.zero_grad()
            update(model, kept)
            optimizer.step()
    return model.state_dict(), kept, [x.requires_grad for x in kept]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    "update",
    [
        *(assigns_gradients, adds_to_assigned_gradients, assigns_data, steps_one_vector),
        *(climbs_first, estimates_curvature, goes_back_in_two_halves),
        *(trains_a_head_on_spent_features, picks_the_worst_points, rolls_back),
    ],
)
def test_it_ends_where_eager_mode_does(update):
    got, expected = train(update, gg.compiling()), train(update, gg.higher_order())
    torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-10)


def test_a_loop_with_no_backward_pass_compiles_too(built):
    train(assigns_gradients, run := gg.compiling())
    assert run.explain().startswith("gradgrad ran 3 of 5 evaluations compiled")


def test_a_gradient_that_was_assigned_while_it_waited_is_a_plain_tensor_afterwards():
    w, other = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    with gg.compiling():
        (w.grad,) = (other.grad,) = torch.autograd.grad((w**3).sum(), w)
        other.grad = None
    w.grad.data.mul_(2)
    assert w.grad.tolist() == pickle.loads(pickle.dumps(w.grad)).tolist() == [6, 6, 6]
    assert other.grad is None
