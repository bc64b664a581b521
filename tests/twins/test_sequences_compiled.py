"""Stock recurrent layers and attention, as loops of a compiled graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradgrad as gg
from benchmarks.losses.workloads import penalised
from gradgrad._ir.graph import Loop
from gradgrad._twins import attention
from tests.graphs import whole_graph
from tests.oracles import assert_gradient_is_slope, assert_trains_as

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def once(loss, **options):
    return gg.compile(loss, strict=True, max_traces=1, **options)


def loops(loss, *args):
    return [node.op for node in whole_graph(loss, *args)[0].nodes if isinstance(node.op, Loop)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4, batch_first=True),
        lambda: nn.LSTM(3, 4, proj_size=2, bidirectional=True),
        lambda: nn.RNN(3, 4, num_layers=2, bias=False, dropout=0.3),
    ],
    ids=["gru", "lstm", "rnn"],
)
def test_layers_train_at_any_length_from_one_trace(make):
    layer = make().double()
    loss = penalised(lambda x: layer(x)[0].sin().sum((1, 2)))
    compiled = once(loss)
    for shape in ((5, 6, 3), (9, 2, 3), (2, 13, 3)):
        x = randn(*shape)

        def seeded(x=x):
            torch.manual_seed(1)
            return compiled(x)

        assert_gradient_is_slope(seeded, layer.parameters())
        if not layer.dropout:
            torch.testing.assert_close(compiled(x), loss(x))
    # The layer, the slope for the penalty, and the gradient of each.
    assert len(loops(loss, x)) == 4 * layer.num_layers * (1 + layer.bidirectional)


READERS = {
    "state": lambda output, state, x: state[0],
    "rows": lambda output, state, x: output.data,
    "padded": lambda output, state, x: pad_packed_sequence(output, True, 0.5)[0],
    "lined up": lambda output, state, x: (
        pad_packed_sequence(output, True, total_length=x.shape[1])[0][..., :3] * x
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_packing_inside_the_function(reader):
    layer = nn.LSTM(3, 2, bidirectional=True).double()

    def loss(x, lengths):
        def score(x):
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return READERS[reader](*layer(packed), x).sin().mean()

        return penalised(score)(x)

    compiled = once(loss)
    for steps, lengths in ((6, [2, 5, 1, 3]), (7, [7, 7, 2, 4]), (5, [1, 1, 1, 1])):
        args = randn(4, steps, 3), torch.tensor(lengths)
        assert_trains_as(compiled(*args), loss(*args), layer.parameters())
    selections = [
        n for n in whole_graph(loss, *args)[0].nodes if n.op is torch.ops.aten.nonzero.default
    ]
    assert bool(selections) == (reader in ("rows", "padded"))
    with pytest.raises(RuntimeError, match=r"(?i)length"):
        compiled(randn(4, 6, 3), torch.tensor([2, 0, 1, 3]))


def test_a_packed_argument():
    layer = nn.GRU(3, 4).double()

    def loss(packed):
        def score(data):
            return pad_packed_sequence(layer(packed._replace(data=data))[0])[0].sum(0)

        return penalised(score)(packed.data)

    compiled = gg.compile(loss, strict=True, max_traces=2)
    for lengths in ([5, 3, 2], [6, 6, 1], [5, 2, 2, 1]):
        packed = pack_padded_sequence(randn(6, len(lengths), 3), lengths)
        assert_trains_as(compiled(packed), loss(packed), layer.parameters())


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 4)
    monkeypatch.setattr(attention, "MOST_SCORES_KEPT", 0)


def test_a_transformer_layer_in_blocks(small_blocks):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True).double()

    def loss(x, padding):
        return penalised(lambda x: layer(x, src_key_padding_mask=padding)[:, 0, 0])(x)

    compiled = once(loss)
    for length in (13, 16, 21):
        args = randn(3, length, 8), torch.arange(length) >= torch.tensor([[5], [13], [9]])
        assert_gradient_is_slope(lambda args=args: compiled(*args), layer.parameters())
        with sdpa_kernel(SDPBackend.MATH):
            expected = loss(*args)
        torch.testing.assert_close(compiled(*args), expected)
    assert [loop.recompute for loop in loops(loss, *args)] == [True] * 4


def test_causal_attention_with_dropout_in_blocks(small_blocks):
    w = randn(3, 3).requires_grad_()

    def score(x):
        return F.scaled_dot_product_attention(x @ w, x, x, dropout_p=0.3, is_causal=True)

    compiled, x = once(penalised(score)), randn(2, 2, 11, 3)

    def seeded():
        torch.manual_seed(1)
        return compiled(x)

    assert_gradient_is_slope(seeded, [w])
    assert compiled(x) != compiled(x)


def test_nothing_in_long_attention_is_quadratic():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.1, batch_first=True)
    loss = penalised(lambda x: layer(x)[:, 0, 0])

    def largest(length):
        nodes = whole_graph(loss, torch.randn(1, length, 8), dynamic=False)[0].nodes
        nodes += [
            inner for node in nodes if isinstance(node.op, Loop) for inner in node.op.body.nodes
        ]
        return max(torch.Size(v.shape).numel() for node in nodes for v in node.results if v)

    assert largest(65_536) == 8 * largest(8_192) == 2 * attention.BLOCK * 65_536
