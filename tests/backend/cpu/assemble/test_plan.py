import pytest
import torch

from tests.backend.harness import Compiled


def planned(fn, *args):
    compiled = Compiled(fn, *args)
    return compiled, compiled.program.plan(compiled.sizes, 1)


def deep(layers):
    weights = [torch.randn(16, 16) / 4 for _ in range(layers)]

    def fn(x):
        for w in weights:
            x = (x @ w).tanh()
        return x.sum()

    return planned(fn, torch.randn(300, 16))


def test_more_layers_need_no_more_kernels_and_no_more_tiles():
    (_, few), (compiled, many) = deep(4), deep(12)
    assert set(many.kernels) == set(few.kernels)
    more = many.bind(compiled.sizes).worker_bytes - few.bind(compiled.sizes).worker_bytes
    assert more <= 8 * 8  # The addresses of eight more weights.


def test_rows_that_stay_in_their_tile_take_no_memory():
    _, plan = deep(2)
    small, large = plan.bind((300,)), plan.bind((300_000,))
    assert (large.shared_bytes, large.worker_bytes) == (small.shared_bytes, small.worker_bytes)
    assert large.table != small.table


def test_sizes_that_put_a_slice_out_of_bounds_are_not_bound():
    _, plan = planned(lambda x: x[7:].exp().sum(), torch.randn(20, 2))
    assert plan.bind((9,)) is not None
    assert plan.bind((5,)) is None


def test_results_are_not_overwritten_by_the_next_call():
    x = torch.randn(50, 3)
    compiled, _ = planned(lambda x: (x.exp(), x.exp().t()), x)
    first, expected = compiled(), x.exp()
    x.add_(1)
    compiled()
    torch.testing.assert_close([*first], [expected, expected.t()])


def test_a_bad_index_raises_and_spoils_no_later_call():
    rows = torch.arange(40) % 10
    compiled, _ = planned(lambda x, rows: x[rows].exp(), torch.randn(10, 3), rows)
    assert not compiled.left_to_pytorch
    rows[3] = 10
    with pytest.raises(IndexError):
        compiled()
    rows[3] = -10
    compiled.check()
