"""Programs for the GPU against eager PyTorch on the CPU. They need `--device cuda` or `mock`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradgrad as gg
from benchmarks.losses.reference import make
from gradgrad._backend.gpu import native
from gradgrad._backend.gpu.driver import Card
from gradgrad._backend.gpu.machine.maths import function_table
from tests.backend.cpu.test_native import slope_loss
from tests.backend.harness import Compiled
from tests.backend.random_graphs import RandomProgram
from tests.devices.helpers import penalty

pytestmark = pytest.mark.usefixtures("on_the_gpu")
sweep = pytest.mark.sweep


def kernels(compiled):
    """Checks the results, and that nothing ran in PyTorch or Inductor."""
    assert not compiled.check().left_to_pytorch
    return compiled.program.plan(compiled.sizes).kernels


@pytest.mark.parametrize(
    "seed", [seed if seed in (3, 4, 8) else pytest.param(seed, marks=sweep) for seed in range(300)]
)
def test_random_graphs_agree_with_eager(seed, monkeypatch):
    # The devices of the mock have different limits.
    monkeypatch.setattr(Compiled, "device", torch.device("cuda", seed % torch.cuda.device_count()))
    program = RandomProgram(seed)
    Compiled(program, *program.args, dynamic=seed % 3 > 0).check()


@pytest.mark.parametrize(
    ("width", "rows", "dtype"),
    [
        (20, 301, torch.float32),
        (97, 65, torch.float64),
        *(
            pytest.param(width, rows, dtype, marks=sweep)
            for width, rows in [(1, 40), (7, 1), (30, 7), (50, 2000), (64, 130), (250, 33)]
            for dtype in (torch.float32, torch.float64)
        ),
    ],
)
def test_any_width_and_row_count(width, rows, dtype):
    assert kernels(Compiled(slope_loss(width, dtype), torch.randn(rows, 3, dtype=dtype)))


def test_one_plan_serves_every_row_count_near_its_own():
    compiled, plans = Compiled(slope_loss(8), torch.randn(600, 3)), set()
    for rows in (513, 640, 767, 1023, 1024):
        compiled.args = (torch.randn(rows, 3),)
        compiled.inputs[0], compiled.sizes = compiled.args[0], (rows,)
        plans.add(compiled.check().program.plan(compiled.sizes))
    assert len(plans) == 1


@sweep
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *(("burgers", 700), ("navier_stokes", 150), ("kuramoto", 100), ("poisson", 21)),
        *(("eikonal", 300), ("gru_penalty", 5), ("lstm_penalty", 5), ("adversarial_text", 4)),
        *(("forces", None), ("maml", None), ("lyapunov", None)),
    ],
)
def test_a_workload(name, rows, cuda):
    with cuda:
        model, loss, args = make(name)
    args = [x.double()[:rows] if x.is_floating_point() else x[:rows] for x in args]
    compiled, weights = (
        gg.compile(loss, backend="native", strict=True),
        [*model.double().parameters()],
    )
    with gg.higher_order():
        expected = torch.autograd.grad(loss(*args), weights, allow_unused=True)
    found = torch.autograd.grad(compiled(*args), weights, allow_unused=True)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
    assert "Inductor" not in compiled.explain(*args)


def test_what_does_not_fit_in_shared_memory_spills(monkeypatch):
    monkeypatch.setattr(native, "card_of", lambda index: Card((7, 0), 2, 3000, 4096, 1 << 20))
    made = kernels(Compiled(slope_loss(64), torch.randn(70, 3), dynamic=False))
    assert 0 < max(kernel.shared_bytes for kernel in made) <= 3000


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"bidirectional": True, "num_layers": 2}, marks=sweep)], ids=str
)
@pytest.mark.parametrize("kind", [nn.GRU, pytest.param(nn.LSTM, marks=sweep)])
def test_a_recurrent_penalty_is_a_few_launches_at_any_length(kind, options):
    model = kind(3, 12, **options).double()
    compiled = Compiled(lambda x: penalty(model, x), torch.randn(9, 5, 3).double())
    for length in 9, 16:
        compiled.args = (torch.randn(length, 5, 3).double(),)
        compiled.inputs[0], compiled.sizes = compiled.args[0], (length, 5)
        assert len(kernels(compiled)) <= 12


def test_a_loop_without_rows():
    def decayed(x):
        return (
            gg.scan(lambda h, v: ((h * v).sin().flip(0) + h.sum(),) * 2, x[0], x)[1].square().sum()
        )

    assert kernels(Compiled(decayed, torch.randn(20, 3).double().requires_grad_(), dynamic=False))


def messages(edges=150, nodes=23):
    weight = torch.randn(5, 5, dtype=torch.float64, requires_grad=True)

    def loss(x, source, sink):
        sent = (x[source] @ weight).tanh()
        return torch.zeros_like(x).index_add(0, sink, sent).sin().sum()

    x = torch.randn(nodes, 5, dtype=torch.float64, requires_grad=True)
    return Compiled(loss, x, *torch.randint(nodes, (2, edges)), dynamic=False)


def test_gathers_and_scatters():
    assert kernels(messages())


@pytest.mark.parametrize(("which", "bad"), [(1, 23), (1, -24), (1, 2**40), (2, 23), (2, -1)])
def test_a_bad_index_raises_and_leaves_the_device_usable(which, bad):
    compiled = messages()
    good, compiled.inputs[which][-1] = compiled.inputs[which][-1].item(), bad
    with pytest.raises(IndexError, match=r"out of bounds .* 23"):
        compiled()
    compiled.inputs[which][-1] = good
    compiled.check()


@pytest.mark.parametrize("build", [messages, lambda: Compiled(slope_loss(20), torch.randn(301, 3))])
def test_results_repeat_to_the_bit(build):
    """On the mock, each of these runs has its threads and blocks in another order."""
    compiled = build()
    first = compiled()
    for _ in range(3):
        assert all(map(torch.equal, first, compiled()))


@pytest.mark.parametrize("shape", [(3000,), (700, 3), (3, 700), (40, 50)], ids=str)
def test_reductions_that_many_threads_share(shape):
    def reduced(x):
        return x.amax(), x.sum(0), x.amin(-1), x.exp().mean(), x.logsumexp(0)

    assert kernels(Compiled(reduced, torch.randn(shape), dynamic=False))


def test_a_million_rows_sum_without_drift():
    x = torch.full((1_000_000, 1), 0.1)
    (total,) = Compiled(lambda x: x.sum(), x)()
    assert total.item() == pytest.approx(x.double().sum().item(), rel=2e-7)


def test_an_infinite_row_is_not_turned_into_nan_by_unused_rows():
    weight, x = torch.ones(5, 3, requires_grad=True), torch.rand(37, 3)
    x[-1, 0] = torch.inf
    compiled = Compiled(lambda x: (x @ weight.T).relu().sum(), x).check()
    assert compiled()[1][:, 0].isinf().all()


def test_weights_may_start_anywhere_in_their_memory(cuda):
    flat, x = torch.randn(1 + 16 * 16, device=cuda), torch.randn(2000, 16, device=cuda)
    compiled = gg.compile(lambda x, w: (x @ w).tanh(), backend="native", strict=True)
    for start in 0, 1:
        weight = flat[start : start + 16 * 16].view(16, 16)
        torch.testing.assert_close(compiled(x, weight), (x @ weight).tanh())


def test_numbers_and_cpu_scalars_are_passed_by_value(cuda):
    def scaled(x, single, double, count, flag):
        return (x * single + double * x.sin() - count).where(flag.to(cuda), x).mean(0)

    compiled, x = gg.compile(scaled, backend="native", strict=True), torch.randn(40, 3, device=cuda)
    for i in range(3):
        single, double = torch.tensor(0.1 * i), torch.tensor(1.5 - i, dtype=torch.float64)
        args = x[i:], single, double, torch.tensor(i), torch.tensor(i != 1)
        torch.testing.assert_close(compiled(*args), scaled(*args))


def test_a_slice_that_becomes_empty_is_left_to_pytorch():
    compiled = Compiled(lambda x: x[2:].exp().sum(0), torch.randn(10, 4))
    compiled.inputs[0], compiled.sizes = torch.randn(2, 4), (2, 4)
    assert torch.equal(compiled()[0], torch.zeros(4))


def test_a_wrong_input_is_an_error_before_any_kernel_runs():
    compiled = Compiled(slope_loss(8), torch.randn(50, 3))
    compiled.inputs[0] = torch.zeros(49, 3)
    with pytest.raises(ValueError, match=r"input 0 .* needs \(\(50, 3\), torch.float32"):
        compiled()


PASSED_ON = {
    "wide enough for cuBLAS": lambda x: (x.repeat(80, 80) @ x.repeat(80, 80)).sin(),
    "left to cuDNN": lambda x: F.conv1d(x[None], x[:, :, None]).sin(),
    "products are in torch.bfloat16": lambda x: (x.bfloat16() @ x.bfloat16()).sin(),
    "lack 9 of its operators, such as cumsum": lambda x: sum((x + i).cumsum(0) for i in range(9)),
    "loops cannot run inside": lambda x: gg.scan(lambda h, v: (h.cumsum(0) * v,) * 2, x[0], x)[1],
}


@pytest.mark.parametrize("reason", PASSED_ON)
def test_explain_says_what_goes_to_inductor(reason, cuda, without_inductor):
    function, x = PASSED_ON[reason], torch.randn(4, 4, device=cuda) / 8
    compiled = gg.compile(function, backend="native", strict=True)
    torch.testing.assert_close(compiled(x), function(x))
    text = compiled.explain(x)
    assert "no native kernels, as" in text and reason in text and "Inductor" in text


def test_a_few_unknown_operators_run_between_the_kernels(cuda):
    compiled = gg.compile(lambda x: x.sin().cumsum(1).exp().sum(), backend="native")
    text = compiled.explain(torch.randn(300, 4, device=cuda))
    assert "native kernels:" in text and "left to PyTorch: cumsum" in text


def test_a_function_that_the_gpu_lacks_is_refused(monkeypatch, without_inductor):
    table = function_table()
    del table["tanh"]
    monkeypatch.setattr("gradgrad._backend.gpu.machine.sweeps.function_table", lambda: table)
    compiled = Compiled(torch.tanh, torch.randn(5)).check()
    assert "as it has the function tanh" in compiled.program.explain(compiled.sizes)


def test_an_old_card_gets_inductor(monkeypatch, without_inductor):
    monkeypatch.setattr(native, "card_of", lambda index: Card((6, 1), 2, 48 << 10, 96 << 10, 1))
    compiled = Compiled(torch.tanh, torch.randn(5)).check()
    assert "need sm_70 or later" in compiled.program.explain(compiled.sizes)


def test_a_kernel_that_cannot_be_loaded_falls_back_with_one_warning(monkeypatch, without_inductor):
    kernel = "gradgrad._backend.gpu.machine.kernel.ptx_of"
    monkeypatch.setattr(kernel, lambda text: ".target sm_999\n.entry k() .maxntid 1")
    compiled = Compiled(torch.tanh, torch.randn(5))
    with pytest.warns(RuntimeWarning, match="cuModuleLoadDataEx gave CUDA_ERROR_") as caught:
        for rows in 5, 500, 5000:
            compiled.args = (torch.randn(rows),)
            compiled.inputs[0], compiled.sizes = compiled.args[0], (rows,)
            compiled.check()
    assert len(caught) == 1
    assert "could not be built or loaded" in compiled.program.explain(compiled.sizes)


def test_auto_stays_with_inductor(cuda, without_inductor):
    text = gg.compile(lambda x: x.sin().sum()).explain(torch.randn(300, 4, device=cuda))
    assert "Inductor" in text and "native" not in text


@sweep
def test_small_determinants_and_picks_by_int32():
    def loss(x, index, order):
        return torch.linalg.slogdet(x[index].sin()[:, order])[1].sum()

    x = torch.randn(40, 3, 3, dtype=torch.float64, requires_grad=True)
    index, order = torch.randint(40, (70,), dtype=torch.int32), torch.tensor([2, 0, 1])
    left = Compiled(loss, x, index, order, dynamic=False).check().left_to_pytorch
    assert {str(op) for op in left} == {
        "aten.linalg_lu_factor_ex.default",
        "aten.linalg_lu_solve.default",
    }
