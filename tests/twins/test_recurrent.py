import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradgrad as gg
from tests.scan.oracle import assert_right_at_every_order

LAYERS = {
    "gru": lambda **options: nn.GRU(3, 4, **options),
    "lstm": lambda **options: nn.LSTM(3, 4, **options),
    "projected": lambda **options: nn.LSTM(3, 4, proj_size=2, **options),
    "tanh": lambda **options: nn.RNN(3, 4, **options),
    "relu": lambda **options: nn.RNN(3, 4, nonlinearity="relu", **options),
}
OPTIONS = {
    "plain": {},
    "deep": {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.4},
    "no bias": {"num_layers": 2, "bias": False},
}
CELLS = {
    "gru": lambda: nn.GRUCell(3, 4),
    "lstm": lambda: nn.LSTMCell(3, 4, bias=False),
    "tanh": lambda: nn.RNNCell(3, 4),
    "relu": lambda: nn.RNNCell(3, 4, nonlinearity="relu"),
}

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def tensors(result):
    if isinstance(result, torch.Tensor):
        return [result]
    return [tensor for part in result for tensor in tensors(part)]


def run(layer, x, state=None, lengths=None):
    torch.manual_seed(1)
    if lengths is None:
        return tensors(layer(x, state))
    output, final = layer(pack_padded_sequence(x, lengths, layer.batch_first, False), state)
    return tensors((pad_packed_sequence(output)[0], final))


def with_gradients(outputs, inputs):
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), inputs)


@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 5, 3]], ids=["padded", "packed"])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_keep_values_gradients_and_draws(kind, options, lengths):
    layer = LAYERS[kind](**OPTIONS[options]).double()
    x = torch.randn(5, 5, 3, dtype=torch.float64, requires_grad=True)
    parts = [torch.randn_like(part).requires_grad_() for part in run(layer, x)[1:]]
    state = tuple(parts) if len(parts) == 2 else parts[0]
    inputs = [x, *parts, *layer.parameters()]
    expected = with_gradients(run(layer, x, state, lengths), inputs)
    with gg.higher_order():
        torch.testing.assert_close(with_gradients(run(layer, x, state, lengths), inputs), expected)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_cells_keep_values_and_gradients(kind, shape, device):
    cell = CELLS[kind]().to(device, torch.float64)
    x = torch.randn(shape, dtype=torch.float64, device=device)
    expected = with_gradients(tensors(cell(x, cell(x))), [*cell.parameters()])
    with gg.higher_order():
        actual = with_gradients(tensors(cell(x, cell(x))), [*cell.parameters()])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["gru", "projected", "tanh"])
def test_layers_are_right_in_every_mode(kind, device):
    layer = LAYERS[kind](bidirectional=True).to(device, torch.float64)

    def f(x, w):
        return torch.func.functional_call(layer, {"weight_hh_l0": w}, x)[0]

    x = torch.randn(3, 2, 3, dtype=torch.float64, device=device)
    assert_right_at_every_order(f, x, layer.weight_hh_l0.detach())


def test_packed_sequences_are_right_in_every_mode():
    layer = nn.GRU(3, 4, bidirectional=True).double()
    packed = pack_padded_sequence(torch.randn(3, 2, 3, dtype=torch.float64), [3, 1])
    assert_right_at_every_order(lambda data: layer(packed._replace(data=data))[0].data, packed.data)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_vmap(kind, device):
    layer, x = LAYERS[kind]().to(device), torch.randn(2, 5, 6, 3, device=device)
    expected = torch.stack([layer(sequence)[0] for sequence in x])
    with gg.higher_order():
        torch.testing.assert_close(torch.vmap(lambda x: layer(x)[0])(x), expected)


@pytest.mark.parametrize("make", [*LAYERS.values(), *CELLS.values()])
def test_autocast_keeps_the_kernels_dtypes(make):
    layer, x = make(), torch.randn(5, 3)
    with torch.autocast("cpu", torch.bfloat16):
        try:
            expected = tensors(layer(x))
        except RuntimeError:
            pytest.skip("PyTorch's own kernel has no bfloat16 form on this processor")
        with gg.higher_order():
            torch.testing.assert_close(tensors(layer(x)), expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.GRUCell(3, 4)(torch.ones(2, 3), torch.ones(1, 4)),
        lambda: nn.GRUCell(3, 4)(torch.ones(2, 5)),
        lambda: nn.LSTMCell(3, 4)(torch.ones(2, 3), (torch.ones(2, 4), torch.ones(2, 1))),
        lambda: nn.GRU(3, 4)(torch.ones(0, 2, 3)),
    ],
)
def test_errors_are_pytorchs(call):
    with pytest.raises(RuntimeError) as plain:
        call()
    with gg.higher_order(), pytest.raises(RuntimeError) as twinned:
        call()
    assert str(twinned.value) == str(plain.value)
