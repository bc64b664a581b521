import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from gradgrad.errors import DerivativeError
from gradgrad.losses import adversarial
from tests.oracles import assert_trains_as, eager_and_compiled, input_gradient, tanh_network


def batch(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def unit(x, dim=1):
    return F.normalize(x, dim=dim)


class Tied(nn.Module):
    """A language model whose output layer is its embedding matrix."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3, dtype=torch.float64)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.score(self.embed(tokens), tokens)

    def score(self, vectors, tokens):
        return F.cross_entropy(self.head(vectors.tanh()).mT, tokens.roll(1, 1))


@eager_and_compiled
@pytest.mark.parametrize(("norm", "steps"), [(2, 1), (math.inf, 1), (2, 3), (math.inf, 3)])
def test_an_input_moves_as_the_formula_says(device, prepare, norm, steps):
    model, x = tanh_network(3, 4, 2, device=device), batch(5, 3, device=device)
    loss = lambda x: model(x).square().mean()  # noqa: E731
    step_size, move = 0.3 if steps == 1 else 0.2, torch.zeros_like(x)
    for _ in range(steps):
        gradient = input_gradient(loss, x + move).detach()
        if norm == 2:
            move = (move + step_size * unit(gradient)).renorm(2, 0, 0.3)
        else:
            move = (move + step_size * gradient.sign()).clamp(-0.3, 0.3)
    options = {"norm": norm} | ({"steps": steps, "step_size": step_size} if steps > 1 else {})
    result = prepare(lambda x: adversarial(lambda: loss(x), x, 0.3, **options))(x)
    assert result.perturbed > result.clean
    assert_trains_as(result.clean, loss(x), model.parameters())
    assert_trains_as(result.perturbed, loss(x + move), model.parameters(), 1e-6)
    assert not x.requires_grad


@eager_and_compiled
@pytest.mark.parametrize("steps", [1, 2])
def test_gradients_flow_through_a_move_that_is_not_detached(prepare, steps):
    model, x = tanh_network(3, 4, 2), batch(5, 3)
    loss = lambda x: model(x).square().mean()  # noqa: E731
    move = 0.3 * unit(input_gradient(loss, x))
    if steps == 2:
        move = 0.3 * unit(move + 0.3 * unit(input_gradient(loss, x + move)))
    run = prepare(lambda x: adversarial(lambda: loss(x), x, 0.3, steps=steps, detach=False)[1])
    assert_trains_as(run(x), loss(x + move), model.parameters(), 1e-6)


@eager_and_compiled
@pytest.mark.parametrize("dim", [None, (0, 1)])
def test_every_read_of_a_tied_matrix_moves(prepare, dim):
    model, tokens = Tied(), torch.randint(5, (2, 4))
    weight, before = model.embed.weight, model.embed.weight.detach().clone()
    loss = lambda weight: functional_call(model, {"embed.weight": weight}, tokens)  # noqa: E731
    move = 0.2 * unit(input_gradient(loss, before), dim or 1)
    run = prepare(lambda tokens: sum(adversarial(lambda: model(tokens), weight, 0.2, dim=dim)))
    assert_trains_as(run(tokens), loss(weight) + loss(weight + move), [weight])
    assert torch.equal(weight, before) and weight.grad is None


@eager_and_compiled
def test_a_modules_output_moves_but_not_its_padding(prepare):
    model, tokens = Tied(), torch.randint(5, (2, 4))
    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])
    vectors = model.embed(tokens)
    gradient = input_gradient(lambda v: model.score(v, tokens), vectors).detach()
    expected = model.score(vectors + 0.2 * unit(gradient * mask[..., None], (1, 2)), tokens)
    run = prepare(lambda t, mask: adversarial(lambda: model(t), model.embed, 0.2, mask=mask)[1])
    assert_trains_as(run(tokens, mask), expected, model.parameters())
    assert_close(model.embed(tokens), vectors)


def test_each_call_of_a_module_and_the_first_of_its_outputs():
    layer, a, b = nn.GRU(2, 3, batch_first=True).double(), batch(4, 2, 2), batch(5, 3, 2)
    loss = lambda: layer(a)[0].sum() - layer(b)[0].sum() + layer(a)[1].sum()  # noqa: E731
    clean, perturbed = adversarial(loss, layer, 0.1, norm="inf")
    assert_close(perturbed, clean + 0.1 * (4 * 2 * 3 + 5 * 3 * 3))


def test_an_intermediate_tensor_and_a_target_computed_beforehand():
    model, x = tanh_network(3, 4, 2), batch(5, 3)
    hidden = model[0](x)
    target = hidden.sum(1, keepdim=True)
    loss = lambda h: (model[1:](h) - target).square().mean()  # noqa: E731
    move = 0.1 * unit(input_gradient(loss, hidden)).detach()
    got = adversarial(lambda: loss(hidden), hidden, 0.1).perturbed
    assert_trains_as(got, loss(hidden + move), model.parameters())


@eager_and_compiled
@pytest.mark.filterwarnings("ignore:this scan keeps")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("site", ["weight", "module"])
def test_inside_a_scan(prepare, recompute, site):
    layer, xs = nn.Linear(2, 2).double(), batch(4, 3, 2)
    at, step = layer if site == "module" else layer.weight, lambda h, x: (layer(h + x).sin(), None)

    def unrolled():
        h = torch.zeros_like(xs[0])
        for x in xs:
            h, _ = step(h, x)
        return h.sum()

    def attack(xs):
        loss = lambda: gg.scan(step, torch.zeros_like(xs[0]), xs, recompute=recompute)[0].sum()  # noqa: E731
        return adversarial(loss, at, 0.1, steps=2).perturbed

    expected = adversarial(unrolled, at, 0.1, steps=2).perturbed
    assert_trains_as(prepare(attack)(xs), expected, layer.parameters())


def test_a_plain_input_that_a_recomputing_scan_closes_over():
    x = batch(3, 2)

    def scanned():
        return gg.scan(lambda h, _: ((h * x).sin(), None), x.cos(), length=2, recompute=True)[
            0
        ].sum()

    written_out = lambda: ((x.cos() * x).sin() * x).sin().sum()  # noqa: E731
    assert_close(*(adversarial(f, x, 0.1, steps=2, step_size=0.03) for f in (scanned, written_out)))


def test_sparse_embeddings():
    embed, tokens = nn.Embedding(5, 4, sparse=True), torch.tensor([1, 3])
    clean, perturbed = adversarial(lambda: embed(tokens).sum(), embed.weight, 0.5)
    assert_close(perturbed, clean + 2 * 0.5 * 2)


def test_a_loss_that_holds_a_derivative_by_what_moves():
    x = batch(5, 3)
    loss = lambda: gg.grad(lambda x: x.pow(3).sum(1))(x).sum()  # noqa: E731
    assert_close(adversarial(loss, x, 0.1).perturbed, 3 * (x + 0.1 * unit(x)).square().sum())


@eager_and_compiled
def test_passes_share_dropout_and_update_statistics_once(prepare):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    plain, x = copy.deepcopy(model), torch.randn(6, 3)
    run = prepare(lambda x, epsilon: adversarial(lambda: model(x).sum(), x, epsilon, steps=2))
    clean, unmoved = run(x, torch.tensor(0.0))
    assert_close(unmoved, clean)
    (clean + unmoved).backward()
    plain(x)
    assert_close(model.state_dict(), plain.state_dict())
    again, moved = run(x, torch.tensor(0.01))
    assert again != clean and again < moved < again + 0.5


@eager_and_compiled
@pytest.mark.parametrize("options", [{}, {"norm": math.inf}, {"detach": False, "steps": 2}])
def test_a_zero_gradient_moves_nothing(prepare, options):
    k = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    x = torch.tensor([[0.0, 0.0], [2.0, 0.0]], dtype=torch.float64)
    run = prepare(lambda x: adversarial(lambda: k * x.square().sum(), x, 0.5, **options)[1])
    assert_trains_as(run(x), k * 2.5**2, [k])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_gradient_whose_square_is_out_of_range(scale):
    x = torch.zeros(1, 4)
    assert adversarial(lambda: scale * x.sum(), x, 0.5).perturbed / scale == pytest.approx(1)


@pytest.mark.parametrize("norm", [2, math.inf])
def test_a_nan_is_not_hidden(norm):
    x = torch.zeros(1, 2)
    clean, perturbed = adversarial(lambda: (x * x).sqrt().sum(), x, 0.5, norm=norm)
    assert clean == 0 and perturbed.isnan()


def test_under_autocast():
    layer, x = nn.Linear(4, 1, bias=False), torch.zeros(1, 4)
    nn.init.constant_(layer.weight, 256.0)
    with torch.autocast("cpu", dtype=torch.float16):
        assert adversarial(lambda: layer(x.half()).sum(), x, 0.5).perturbed == 256
        assert adversarial(lambda: 512 * layer(x).sum(), layer, 0.5).perturbed == 256


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, x = tanh_network(3, 4, 2), batch(5, 3)
    expected = adversarial(lambda: model(x).square().mean(), x, 0.3, steps=2)
    with mode():
        here = x.clone()
        got = adversarial(lambda: model(here).square().mean(), here, 0.3, steps=2)
    assert_close(got, expected)
    assert not got.clean.requires_grad and not got.perturbed.requires_grad


@pytest.mark.parametrize("site", ["input", "weight", "module"])
def test_under_vmap(site):
    model, xs = tanh_network(3, 4, 2), batch(2, 5, 3)

    def attack(x):
        at = {"input": x, "weight": model[0].weight, "module": model[0]}[site]
        return sum(adversarial(lambda: model(x).square().mean(), at, 0.3))

    assert_trains_as(torch.vmap(attack)(xs).sum(), sum(map(attack, xs)), model.parameters())


def test_a_loss_that_hands_what_moves_to_a_transform():
    x = batch(5, 3)
    moved = adversarial(lambda: torch.vmap(torch.dot)(x, x).sum(), x, 0.1).perturbed
    assert_close(moved, (x + 0.1 * unit(x)).square().sum())
    with pytest.raises(DerivativeError, match=r"argument of a `torch\.func` transform"):
        adversarial(lambda: torch.func.grad(torch.sum)(x).sum(), x, 0.1)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("reader", ["Function", "TorchScript", "checkpoint"])
def test_a_read_that_cannot_be_moved_is_refused_and_the_cure_works(reader, requires_grad):
    x = batch(2, 4).requires_grad_(requires_grad)
    double = {
        "Function": Double.apply,
        "TorchScript": reader == "TorchScript" and torch.jit.trace(lambda x: 2 * x, x),
        "checkpoint": lambda x: checkpoint(lambda x: 2 * x, x, use_reentrant=False),
    }[reader]
    with pytest.raises(DerivativeError, match=rf"{reader}.*cannot be moved.*at.clone\(\)"):
        adversarial(lambda: (x + double(x)).sum(), x, 0.5)
    assert x.requires_grad == requires_grad
    clean, perturbed = adversarial(lambda: (x + double(x.clone())).sum(), x, 0.5)
    assert_close(perturbed, clean + 3 * 2 * 0.5 * 2)


def test_what_is_never_read_is_an_error():
    layer, x = nn.Linear(3, 1), torch.randn(2, 3)
    earlier = layer(x)
    with pytest.raises(DerivativeError, match="never reads"):
        adversarial(lambda: earlier.sum() / x.shape[0], x, 0.1)
    with pytest.raises(DerivativeError, match="never reads"):
        adversarial(earlier.sum, layer.weight, 0.1)
    with pytest.raises(DerivativeError, match="never calls"):
        adversarial(earlier.sum, layer, 0.1)
    with pytest.raises(DerivativeError, match="re-roots"):
        adversarial(lambda: layer(x.detach().requires_grad_()).sum(), x, 0.1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"epsilon": -0.1}, ValueError, "epsilon.*negative"),
        ({"epsilon": torch.tensor(-0.1)}, ValueError, "epsilon.*negative"),
        ({"epsilon": math.nan}, ValueError, "finite"),
        ({"epsilon": torch.ones(2)}, TypeError, "0-d"),
        ({"step_size": -1}, ValueError, "step_size"),
        ({"norm": 1}, ValueError, "2 or math.inf"),
        ({"steps": 0}, ValueError, "at least 1"),
        ({"dim": 2}, ValueError, "axes"),
        ({"mask": torch.ones(3)}, ValueError, "first axes"),
        ({"at": torch.ones(2, dtype=torch.long)}, TypeError, "embedding module"),
        ({"loss": torch.tensor(1.0)}, TypeError, "takes a function"),
        ({"loss": lambda: torch.ones(2)}, ValueError, "scalar"),
        ({"loss": lambda: 1.0}, TypeError, "scalar"),
    ],
)
def test_bad_arguments(changes, error, message):
    x = torch.randn(2, 3)
    with pytest.raises(error, match=f"test_adversarial.py.*{message}"):
        adversarial(**{"loss": lambda: x.sum(), "at": x, "epsilon": 0.1} | changes)
    assert not x.requires_grad
