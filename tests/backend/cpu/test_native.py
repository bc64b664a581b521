import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._backend.cpu import native
from gradgrad._backend.cpu.assemble import plan
from gradgrad._backend.cpu.processor import Processor, host
from tests.backend.harness import Compiled, narrower_targets, threads
from tests.backend.random_graphs import RandomProgram


def check_random_program(seed):
    targets = [None, None, *narrower_targets()]
    program = RandomProgram(seed)
    target = targets[seed % len(targets)]
    Compiled(program, *program.args, target=target, dynamic=seed % 3 > 0).check()


@pytest.mark.parametrize("seed", range(48))
def test_random_graphs_agree_with_eager(seed):
    check_random_program(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(48, 800))
def test_many_random_graphs_agree_with_eager(seed):
    check_random_program(seed)


def slope_loss(width, dtype=torch.float32):
    layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    model = nn.Sequential(*layers).to(dtype)

    def loss(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.square().sum(1) - 1).square().mean()

    return loss


@pytest.mark.parametrize("target", [None, *narrower_targets()], ids=lambda t: t and t.cpu)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "rows"), [(1, 40), (7, 1), (20, 301), (64, 130), (97, 65)])
def test_any_width_and_row_count(width, rows, dtype, target):
    compiled = Compiled(slope_loss(width, dtype), torch.randn(rows, 3, dtype=dtype), target=target)
    assert not compiled.check().left_to_pytorch


def test_one_trace_serves_every_row_count():
    compiled = Compiled(slope_loss(20), torch.randn(100, 3))
    for rows in (2, 15, 16, 17, 64, 127, 128, 1000, 5000):
        compiled.args = (torch.randn(rows, 3),)
        compiled.inputs[0], compiled.sizes = compiled.args[0], (rows,)
        compiled.check()


def test_strided_broadcast_and_lazily_negated_inputs():
    compiled = Compiled(slope_loss(8), torch.randn(50, 3))
    imaginary = torch.randn(50, 3, dtype=torch.complex64).conj().imag
    for x in (
        torch.randn(3, 50).T,
        torch.randn(101, 7)[1::2, 2:5],
        torch.randn(3).expand(50, 3),
        imaginary,
    ):
        compiled.args, compiled.inputs[0] = (x,), x
        compiled.check()


@pytest.mark.parametrize(
    "wrong",
    [
        torch.zeros(49, 3),
        torch.zeros(50, 2),
        torch.zeros(50, 3).double(),
        torch.zeros(50, 3, device="meta"),
    ],
    ids=["rows", "width", "dtype", "device"],
)
def test_a_wrong_input_is_an_error_before_native_code_runs(wrong, monkeypatch):
    launches = []
    monkeypatch.setattr(plan, "_launcher", lambda target: launches.append)
    compiled = Compiled(slope_loss(8), torch.randn(50, 3))
    compiled.inputs[0] = wrong
    with pytest.raises(ValueError, match=r"input 0 .* needs \(\(50, 3\), torch.float32"):
        compiled()
    assert not launches


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_same_inputs_and_threads_give_the_same_bits(count):
    loss, x = slope_loss(32), torch.randn(3000, 3)
    with threads(count):
        first = Compiled(loss, x).check()()
        # Another history: this program was traced, and first run, on other rows.
        other = Compiled(loss, torch.randn(40, 3))
        other()
        other.inputs[0], other.sizes = x, (3000,)
        for _ in range(3):
            assert all(map(torch.equal, first, other()))


def test_threads_share_the_rows_as_pytorch_is_told():
    compiled = Compiled(slope_loss(32), torch.randn(3000, 3))
    results = []
    for count in (1, 2):
        with threads(count):
            results.append(compiled())
    # Each thread has its own partial sums, which round differently.
    assert not all(map(torch.equal, *results))


def test_without_openmp_one_thread_gives_the_same_bits(monkeypatch):
    loss, x = slope_loss(32), torch.randn(3000, 3)
    with threads(2):
        parallel = Compiled(loss, x)()
        monkeypatch.setattr(plan, "openmp", lambda: [0, 0, 0])
        assert all(map(torch.equal, parallel, Compiled(loss, x)()))


def test_working_memory_does_not_grow_with_the_rows():
    compiled = Compiled(slope_loss(20), torch.randn(100, 3))
    few, many = (compiled.program.plan((rows,), 2).bind((rows,)) for rows in (10**4, 10**8))
    assert (few.shared_bytes, few.worker_bytes) == (many.shared_bytes, many.worker_bytes)


def test_a_million_rows_sum_without_drift():
    x = torch.full((1_000_000, 1), 0.1)
    (total,) = Compiled(lambda x: x.sum(), x)()
    assert total.item() == pytest.approx(x.double().sum().item(), rel=2e-7)


def test_an_infinite_row_is_not_turned_into_nan_by_unused_lanes():
    weight = torch.ones(5, 3, requires_grad=True)
    x = torch.rand(37, 3)
    x[-1, 0] = torch.inf
    compiled = Compiled(lambda x: (x @ weight.T).relu().sum(), x).check()
    assert compiled()[1][:, 0].isinf().all()


def test_a_slice_that_becomes_empty_is_left_to_pytorch():
    compiled = Compiled(lambda x: x[2:].exp().sum(0), torch.randn(10, 4))
    compiled.inputs[0], compiled.sizes = torch.randn(2, 4), (2, 4)
    assert torch.equal(compiled()[0], torch.zeros(4))


@pytest.mark.parametrize("bad", [-31, 30, 2**40])
def test_an_index_out_of_range_raises_pytorchs_error(bad):
    table = torch.randn(30, 8, requires_grad=True)
    compiled = Compiled(lambda index: table[index].sin().sum(), torch.randint(-30, 30, (100,)))
    assert not compiled.check().left_to_pytorch
    compiled.inputs[0][77] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        compiled()


def test_results_outlive_the_next_call():
    compiled = Compiled(slope_loss(8), torch.randn(50, 3))
    first = compiled()
    copies = [tensor.clone() for tensor in first]
    compiled.inputs[0] = torch.randn(50, 3)
    compiled()
    assert all(map(torch.equal, first, copies))


def test_a_large_workspace_is_given_back(monkeypatch):
    monkeypatch.setattr(native, "_workspaces", [])
    monkeypatch.setattr(native, "_KEPT_BYTES", 100)
    Compiled(slope_loss(8), torch.randn(50, 3)).check()
    assert not native._workspaces


def test_explain_shows_regions_and_what_is_left_to_pytorch():
    layer = nn.Linear(4, 8)
    text = str(
        gg.compile(lambda x: layer(x).cumsum(1).sum(), backend="native").explain(
            torch.randn(300, 4)
        )
    )
    assert "row region, native: 2,400 rows" in text or "row region, native: 300 rows" in text
    assert "left to PyTorch: cumsum" in text


class Doubled(Processor):
    """The kernels of AVX-512, whose vectors LLVM splits to fit this processor."""

    vector_bytes = 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [21, 64])
def test_the_widest_vectors_on_any_processor(width, dtype):
    target = Doubled(**vars(host()) | {"has_vector_library": False})
    loss, table = slope_loss(width, dtype), torch.randn(9, 37, dtype=dtype, requires_grad=True)
    x, index = torch.randn(200, 3, dtype=dtype), torch.randint(9, (200,))
    Compiled(lambda x, i: loss(x) + table[i].tanh().mean(), x, index, target=target).check()


@pytest.mark.parametrize("rows", [23, 300])
def test_many_products_with_one_wide_weight(rows):
    weight = torch.randn(272, 256, dtype=torch.float64).div(16).requires_grad_()
    x = torch.randn(rows, 272, dtype=torch.float64, requires_grad=True)
    Compiled(lambda x: sum(((x + k).sin() @ weight).cos().mean() for k in range(8)), x).check()


@pytest.mark.parametrize("count", [2, 3])
def test_threads_that_share_the_adding_up_give_the_bits_of_one(count, monkeypatch):
    loss, x = slope_loss(259, torch.float64), torch.randn(150, 3, dtype=torch.float64)
    with threads(count):
        together = Compiled(loss, x).check()()
        monkeypatch.setattr(plan, "openmp", lambda: [0, 0, 0])
        assert all(map(torch.equal, Compiled(loss, x)(), together))


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [(7, 9, 13, torch.float32), (1, 30, 11, torch.float64), (19, 17, 1, torch.float32)],
)
def test_each_row_multiplies_matrices_of_its_own(m, k, n, dtype):
    left, right = (torch.nn.Linear(32, size, dtype=dtype) for size in (m * k, k * n))

    def loss(x):
        return (left(x).view(-1, m, k) @ right(x).view(-1, k, n)).tanh().sum()

    compiled = Compiled(loss, torch.randn(70, 32, dtype=dtype)).check()
    kernels = compiled.program.plan(compiled.sizes, torch.get_num_threads()).kernels
    assert "RowProduct" in {type(each.kernel).__name__ for each in kernels}


def test_inputs_that_were_vouched_for_are_checked_again_when_they_change():
    x = torch.randn(6, 6)
    program = Compiled(lambda x: x * 2, x, dynamic=False).program
    others = [x.T, torch._neg_view(x), x[:1].expand(6, 6), x.to_sparse(), x + 1]
    for other in others:
        for given in (x, x, x, other, other, other):
            assert program([given], ())[0].to_dense().equal(2 * given.to_dense())
    with pytest.raises(ValueError, match="the graph needs"):
        program([x[:3]], ())
