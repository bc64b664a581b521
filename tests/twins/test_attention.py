import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradgrad as gg
from gradgrad._twins import attention
from tests.scan.oracle import ALL_MODES, assert_right_at_every_order


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def with_a_dead_row(mask):
    mask[..., 1, :] = False if mask.dtype == torch.bool else -math.inf
    return mask


CASES = {
    "plain": dict,
    "causal": lambda: {"is_causal": True},
    "scale": lambda: {"scale": -0.7},
    "grouped": lambda: {"enable_gqa": True, "is_causal": True},
    "bool mask": lambda: {"attn_mask": with_a_dead_row(torch.rand(7, 5) < 0.6)},
    "float mask": lambda: {"attn_mask": with_a_dead_row(randn(2, 1, 7, 5))},
    "learnt bias": lambda: {"attn_mask": randn(4, 7, 5).requires_grad_()},
    "padding": lambda: {"attn_mask": (torch.arange(5) < torch.tensor([[3], [0]]))[:, None, None]},
}


def qkv(options):
    heads = 2 if options.get("enable_gqa") else 4
    return randn(2, 4, 7, 3), randn(2, heads, 5, 3), randn(2, heads, 5, 2)


@pytest.fixture(params=["whole", "blocks"])
def form(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr(attention, "BLOCK", 3)
        monkeypatch.setattr(attention, "MOST_SCORES_KEPT", 0)
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_keeps_values_and_gradients(case, form):
    options = CASES[case]()
    args = [t.requires_grad_() for t in qkv(options)]
    learnt = [t for t in options.values() if getattr(t, "requires_grad", False)]

    def results():
        output = F.scaled_dot_product_attention(*args, **options)
        return output, torch.autograd.grad(output.sin().sum(), args + learnt)

    with sdpa_kernel(SDPBackend.MATH):
        expected = results()
    with gg.higher_order():
        torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("case", ["grouped", "float mask", "dropout"])
def test_is_right_in_every_mode(case, form):
    options = {"dropout_p": 0.3} if case == "dropout" else CASES[case]()

    def f(*args):
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(*args, **options)

    modes = ALL_MODES if form == "whole" else ("aaa", "rfr")
    assert_right_at_every_order(f, *qkv(options), modes=modes)


def test_a_mask_and_causality_combine(form):
    args, mask = [t.requires_grad_() for t in qkv({})], torch.arange(5) > 1
    expected = F.scaled_dot_product_attention(*args, mask & torch.ones(7, 5).tril().bool())
    with gg.higher_order():
        actual = F.scaled_dot_product_attention(*args, mask, is_causal=True)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("rate", [0.1, 0.75, 1.0])
def test_dropout_in_blocks_is_independent_at_its_rate(rate, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES_KEPT", 0)
    query, identity = torch.zeros(2, 300, 1, requires_grad=True), torch.eye(300)
    with gg.higher_order():
        first, second = (
            F.scaled_dot_product_attention(query, query, identity, dropout_p=rate) for _ in range(2)
        )
    kept = (first != 0).float()
    assert (300 * first * (1 - rate)).allclose(kept)
    others = [kept.roll(1, axis) for axis in range(3)] + [(second != 0).float()]
    assert kept.mean().item() == pytest.approx(1 - rate, abs=0.005)
    for other in others:
        assert (kept * other).mean().item() == pytest.approx((1 - rate) ** 2, abs=0.005)


def test_vmap(form):
    args = qkv({})
    with gg.higher_order():
        batched = torch.vmap(F.scaled_dot_product_attention)(*args)
    torch.testing.assert_close(batched, F.scaled_dot_product_attention(*args))


def test_autocast_and_large_scores(form):
    query = (300 * torch.randn(1, 2, 7, 4)).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        expected = F.scaled_dot_product_attention(query, query, query)
        with gg.higher_order():
            actual = F.scaled_dot_product_attention(query, query, query)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.ones(2, 4, 5, 3)},
        {"key": randn(2, 4, 5, 2)},
        {"attn_mask": torch.ones(7, 5, dtype=torch.int64)},
        {"attn_mask": randn(3, 2, 4, 7, 5)},
        {"key": randn(2, 3, 5, 3), "value": randn(2, 3, 5, 3), "enable_gqa": True},
    ],
)
def test_errors_are_pytorchs(change):
    query, key, value = qkv({})
    arguments = {"query": query.requires_grad_(), "key": key, "value": value} | change
    with pytest.raises(RuntimeError) as plain:
        F.scaled_dot_product_attention(**arguments)
    with gg.higher_order(), pytest.raises(RuntimeError) as twinned:
        F.scaled_dot_product_attention(**arguments)
    assert str(twinned.value) == str(plain.value)
