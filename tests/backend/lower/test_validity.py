"""Input that PyTorch's kernels refuse is refused by a compiled function too."""

import pytest
import torch
import torch.nn.functional as F
from torch import ones, tensor

import gradgrad as gg

MASK, COUNTS, WIDE = ones(3).bool(), ones(3).long(), ones(3, 2).double()

CASES = {
    "index_add broadcasts": (
        lambda t, i, v: t.index_add(0, i, v),
        ones(2, 3),
        tensor([0, 1]),
        ones(2, 1),
    ),
    "index_add from the end": (lambda t, i: t.index_add(0, i, t), ones(2, 3), tensor([0, -1])),
    "index_select by a matrix": (lambda t, i: t.index_select(0, i), ones(2, 3), ones(2, 2).long()),
    "index past the end": (lambda t, i: t[i], ones(2, 3), tensor([0, 2])),
    "mm of two dtypes": (lambda a, b: a @ b, ones(2, 3), WIDE),
    "mv of two dtypes": (lambda a, b: a @ b, ones(2, 3), WIDE[:, 0]),
    "unused bias": (lambda c, a: torch.addmm(c, a, a, beta=0), ones(5), ones(2, 2)),
    "output padding": (
        lambda x, w: F.conv_transpose1d(x, w, output_padding=2),
        ones(40, 2, 5),
        ones(2, 3, 2),
    ),
    "fill overflows": (lambda t, m: t.masked_fill(m, 1e300), ones(3), MASK),
    "clamp overflows": (lambda t: t.clamp(max=1e300), ones(3)),
    "mask subtracted": (lambda t, m: t - m, ones(3), MASK),
    "one minus mask": (lambda m: 1 - m, MASK),
    "fractional alpha": (lambda n: n.add(n, alpha=0.5), COUNTS),
    "label too large": (lambda y: F.one_hot(y, 3).float().sum(0), tensor([0, 3])),
    "label negative": (lambda y: F.one_hot(y, 3).float().sum(0), tensor([0, -1])),
}


@pytest.mark.parametrize("name", CASES)
def test_refused_as_in_eager_mode(name):
    f, *args = CASES[name]
    for run in f, gg.compile(f):
        with pytest.raises((RuntimeError, IndexError)):
            run(*args)


def test_labels_are_checked_on_every_call():
    counts = gg.compile(lambda y: F.one_hot(y, 3).float().sum(0), strict=True)
    assert counts(tensor([0, 2, 2])).tolist() == [1, 0, 2]
    with pytest.raises(RuntimeError, match=r"[Cc]lass values"):
        counts(tensor([0, 3, 2]))
