"""`gg.compiling()` around whole loops."""

import copy
import gc
import inspect
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import gradgrad as gg
from gradgrad._compile.stages import CompiledStage
from gradgrad._record import probes
from gradgrad._record.placeholders import HANDLES
from gradgrad._torch.interception import function_mode_count, in_dispatch_mode
from gradgrad._trace.tracer import Tracer
from tests.compile.helpers import assert_trains_alike, network, penalty, points, slope


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_a_penalty_has_its_closed_form(built):
    k = torch.tensor(1.5, requires_grad=True)
    with gg.compiling() as run:
        for step in range(1, 5):
            x, k.grad = torch.full((3,), float(step), requires_grad=True), None
            y = k * x**2
            loss = (y + slope(y, x) ** 2).mean()
            loss.backward()
            assert loss.item() == pytest.approx(10.5 * step**2)
            assert k.grad.item() == pytest.approx(13 * step**2)
    assert len(built) == 1
    assert "3 of 4 steps compiled (75%)" in run.explain()


def test_it_is_a_decorator_nests_and_keeps_its_programs(built):
    model = network()

    @gg.compiling()
    def step():
        with gg.compiling() as inner:
            penalty(model, points()).backward()
        return inner.explain()

    assert ["1 of 1" in step() for _ in range(3)] == [False, True, True]
    assert len(built) == 1


def test_floats_and_sizes_that_change_share_a_program(built):
    def loss(model, step):
        atoms, edges, molecules = 9 + step, 31 + 3 * step, 2 + step % 3
        x, pairs = points(atoms).requires_grad_(), torch.randint(atoms, (2, edges))
        batch = torch.arange(atoms) % molecules
        pulls = model(x[pairs[0]] - x[pairs[1]])
        each = pulls.new_zeros(atoms, 1).index_add_(0, pairs[0], pulls).view(atoms, -1)
        energy = each.new_zeros(int(batch.max()) + 1, 1).index_add(0, batch, each)
        return energy.square().mean() / (step + 1) + 0.9**step * slope(energy, x).square().mean()

    assert "11 of 12" in assert_trains_alike(loss, steps=12)
    assert len(built) == 1


def test_sizes_that_only_coincided_come_apart():
    def loss(model, step):
        first, second = 3 + step, 3 + step if step < 4 else 20 - step
        return penalty(model, points(first)) + model(points(second)).sum() / second

    assert "7 of 8" in assert_trains_alike(loss, steps=8)


def test_a_read_before_backward_costs_no_second_pass(monkeypatch):
    model, runs, run = network(), [], CompiledStage.run
    monkeypatch.setattr(CompiledStage, "run", lambda *args: runs.append(1) or run(*args))
    with gg.compiling():
        for _ in range(5):
            runs.clear()
            fit, smooth = model(points()).square().mean(), penalty(model, points())
            loss = fit + smooth
            assert fit.item() + smooth.item() == pytest.approx(loss.item())
            loss.backward()
    assert runs == [1]


def test_a_dead_pass_needs_no_new_program(built):
    model, kept = network(), []
    with gg.compiling():
        for step in range(8):
            if step == 5:
                kept.append(penalty(model, points(9)))
            penalty(model, points()).backward()
        assert len(built) == 1


def test_a_late_read_gives_the_value_from_before_the_step():
    model, x, buffer = network(), points(), points().numpy()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with gg.compiling():
        for _ in range(5):
            before = copy.deepcopy(model), torch.tensor(buffer)
            hidden = model[0](torch.from_numpy(buffer)).repeat(20, 1)
            (penalty(model, x) + hidden.mean()).backward()
            optimizer.step()
            buffer += 1
            assert torch.allclose(hidden, before[0][0](before[1]).repeat(20, 1))


def test_two_networks_with_an_optimizer_each():
    def run(block):
        torch.manual_seed(0)
        maker, critic = network(nn.BatchNorm1d(5), nn.ReLU(True), outputs=2), network()
        optimizers = [torch.optim.Adam(m.parameters(), 0.01, eps=1e-3) for m in (maker, critic)]
        with block:
            for _ in range(5):
                fake = maker(points())
                optimizers[1].zero_grad()
                critic(fake.detach()).mean().backward(torch.tensor(-1.0).double())
                penalty(critic, 0.5 * fake + points()).backward()
                optimizers[1].step()
                optimizers[0].zero_grad()
                critic.requires_grad_(False)
                critic(fake).mean().backward()
                critic.requires_grad_(True)
                optimizers[0].step()
        return maker.state_dict(), critic.state_dict()

    torch.testing.assert_close(run(gg.compiling()), run(gg.higher_order()))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True),
        lambda p: torch.optim.AdamW(p, 0.01, maximize=True),
        lambda p: torch.optim.LBFGS(p, max_iter=3, line_search_fn="strong_wolfe"),
    ],
)
def test_an_optimizer_with_a_closure(make):
    def run(block):
        torch.manual_seed(0)
        model, x = network(nn.LayerNorm(5), nn.Tanh()), points()
        optimizer = make(model.parameters())

        def closure():
            optimizer.zero_grad()
            loss = slope(slope(model(x.requires_grad_()), x), x).square().mean()
            loss.backward()
            return loss

        with block:
            return [optimizer.step(closure).item() for _ in range(4)], model.state_dict()

    torch.testing.assert_close(run(gg.compiling()), run(gg.higher_order()))


def test_an_error_in_a_step_leaves_the_block_on():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with gg.compiling():
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        assert id(y := model(points())) in HANDLES
    assert type(y) is torch.Tensor


def test_points_made_once_serve_every_step():
    def run(block):
        torch.manual_seed(0)
        model, a, b = network(), points(6, 1).requires_grad_(), points(6, 1).requires_grad_()
        with block:
            x = torch.cat([a, b], 1)
            for _ in range(6):
                slope(model(x), x).square().sum().backward()
        return a.grad, model[0].weight.grad

    torch.testing.assert_close(run(gg.compiling()), run(gg.higher_order()))


def test_a_second_backward_pass_and_a_changed_weight_raise_as_in_eager_mode():
    model = network()
    with gg.compiling():
        for _ in range(3):
            loss = penalty(model, points())
            loss.backward()
            with pytest.raises(gg.errors.StaleGraphError, match="second time"):
                loss.backward()
            loss = penalty(model, points())
            with torch.no_grad():
                model[2].weight.mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()
            hidden = model[:2](points())
            hidden += 1
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                penalty(model, points()).add(hidden.sum()).backward()


@pytest.mark.parametrize("prepare", [gg.compile, gg.compiling()])
def test_a_derivative_of_one_result_by_another(prepare):
    model = network()

    def both(x):
        hidden = model[:2](x)
        return hidden, (model[2](hidden) * hidden).sum() + penalty(model, x)

    def use(fn, x):
        hidden, y = fn(x)
        hidden.retain_grad()
        (inner,) = torch.autograd.grad(y, hidden, create_graph=True)
        model.zero_grad()
        (y + inner.square().sum()).backward()
        return inner, hidden.grad, [p.grad for p in model.parameters()]

    fast = prepare(both)
    for x in (points(), points(), points()):
        torch.testing.assert_close(use(fast, x), use(both, x))


class Noisy(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Noisy.calls += 1
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


def test_explain_names_every_obstacle_with_its_line():
    model, before = network(), Noisy.calls
    with gg.compiling() as run:
        for _ in range(3):
            first = next_line()
            y = Noisy.apply(model(points()))
            second = next_line()
            (y * 2).retain_grad()
            y.sum().backward()
    assert Noisy.calls == before + 3
    assert "0 of 3 steps" in run.explain()
    assert f"Python has to run on each step at {first}" in run.explain()
    assert f"gradient of a result at {second}" in run.explain()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda y: y @ y, "mat1 and mat2 shapes cannot be multiplied"),
        (lambda y: y @ torch.ones(1, 1), "same dtype"),
        (lambda y: y.view(5), "invalid for input of size 6"),
        (lambda y: y[torch.ones(4, dtype=torch.bool)], "shape of the mask"),
    ],
)
def test_a_mistake_raises_eagers_error_at_once(mistake, message):
    with gg.compiling(), pytest.raises((RuntimeError, IndexError), match=message) as caught:
        mistake(network()(points()))
    assert caught.value.__context__ is None


def test_a_bad_index_names_its_line_and_changes_nothing():
    model = network(nn.BatchNorm1d(5), nn.Tanh())

    def step(index):
        nonlocal line
        line = next_line()
        picked = (y := model(points()))[(y[:2, 0] * 0).long() + torch.tensor([0, index])]
        (picked.sum() + penalty(model, points())).backward()

    line = None
    with gg.compiling():
        for _ in range(3):
            step(1)
        before = [p.grad.clone() for p in model.parameters()]
        with pytest.raises(IndexError, match="out of bounds") as caught:
            step(99)
        assert line in str(caught.value)
        torch.testing.assert_close([p.grad for p in model.parameters()], before)
        step(1)
    assert all(type(buffer) is torch.Tensor for buffer in model.buffers())


@pytest.mark.parametrize(
    "route",
    [
        lambda y: pickle.loads(pickle.dumps(y.detach())),
        lambda y: copy.deepcopy(y.detach()),
        lambda y: ThreadPoolExecutor(1).submit(lambda: y * 1).result(),
        lambda y: nn.Parameter(y),
        lambda y: torch.autograd.Variable(y),
        lambda y: torch.tensor(y.tolist(), dtype=y.dtype),
        lambda y: torch.from_numpy(y.detach().numpy()),
    ],
)
def test_another_route_gets_the_real_tensor(route):
    model, x = network(), points()
    with gg.compiling():
        found = route(model(x))
    torch.testing.assert_close(found, model(x))


def test_a_call_that_no_mode_sees_keeps_the_history():
    w = points().requires_grad_()
    with gg.compiling():
        y = w.sin()
        with torch._C.DisableTorchFunction():
            z = torch.mul(y, w)
        z.sum().backward()
    torch.testing.assert_close(w.grad, w.sin() + w * w.cos())


def test_python_sees_plain_sizes_and_no_compiler():
    with gg.compiling():
        y = network()(points())
        assert type(y.shape[0]) is int and not torch.compiler.is_compiling()
        assert y.requires_grad and not y.is_leaf and y.is_contiguous() and len(y) == 6


def keeps_its_losses(model, step, kept):
    loss = penalty(model, points())
    loss.backward()
    kept.append(loss)


def keeps_its_outputs(model, step, kept):
    y = model(points(100))
    y.square().mean().backward()
    kept.append(y.detach())


def adds_up_its_losses(model, step, kept):
    kept[:] = [sum(kept) + penalty(model, points()).detach()]


def never_repeats(model, step, kept):
    y = model(points())
    for bit in f"{step:b}":
        y = y.sin() if bit == "1" else y.cos()
    y.sum().backward()


@pytest.mark.parametrize("steps", [400, pytest.param(10_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "loop", [keeps_its_losses, keeps_its_outputs, adds_up_its_losses, never_repeats]
)
def test_memory_stays_flat(loop, steps, monkeypatch):
    monkeypatch.setattr("gradgrad._record.recorder._CALLS_BETWEEN_SWEEPS", 256)
    model, kept = network(), []

    def live():
        return sum(type(x).__name__ in ("Tensor", "Slot") for x in gc.get_objects()) - len(kept)

    with gg.compiling():
        for step in range(100):
            loop(model, step, kept)
        gc.collect()
        before = live()
        for step in range(100, 100 + steps):
            loop(model, step, kept)
        gc.collect()
        assert live() - before < 400


def test_a_finished_step_does_not_keep_its_batch():
    model = network()
    with gg.compiling():
        for _ in range(3):
            batch = weakref.ref(x := points())
            loss = penalty(model, x)
            loss.backward()
            del x
            assert batch() is None


def test_a_loop_that_gains_nothing_is_left_alone(built):
    model = network()
    with gg.compiling() as run:
        for step in range(64, 100):
            never_repeats(model, step, [])
    assert not built
    assert "28 ran eagerly, since noting their calls had cost more" in run.explain()


@pytest.mark.parametrize("operators", [0, 3, 20, 45])
def test_ctrl_c_in_a_trace_is_neither_lost_nor_fatal(operators, built, monkeypatch, request):
    model, x, run, left = network(), points(), Tracer.run, iter(range(operators + 1))

    def pressed(*args):
        if next(left, None) == operators:
            signal.raise_signal(signal.SIGINT)
        return run(*args)

    monkeypatch.setattr(Tracer, "run", pressed)
    # A process that was started in the background ignores the signal.
    request.addfinalizer(
        partial(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
    )
    with pytest.raises(KeyboardInterrupt), gg.compiling():
        for _ in range(3):
            penalty(model, x).backward()
    assert not (function_mode_count() or in_dispatch_mode() or HANDLES)
    assert torch.is_grad_enabled() and gc.isenabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_trains_alike(lambda model, step: penalty(model, x))


class Labelled(torch.Tensor):
    def __new__(cls, x, label):
        return super().__new__(cls, x)

    def __init__(self, x, label):
        self.label = label


class Logged(torch.Tensor):
    seen = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Logged.seen += (func,) * (func is torch.Tensor.sin)
        return super().__torch_function__(func, types, args, kwargs)


def labelled(model, step):
    x = Labelled(points(), "x").requires_grad_()
    u = Labelled(model(x.as_subclass(torch.Tensor)), "u")
    assert u.label == "u" and isinstance(u * 2, Labelled)
    return (slope(u, x) * u).square().mean()


def logged(model, step):
    before, x = len(Logged.seen), points().requires_grad_()
    u = model(x).as_subclass(Logged).sin()
    assert len(Logged.seen) == before + 1 and isinstance(u, Logged)
    return slope(u, x).square().mean()


def distribution(model, step):
    x = points().requires_grad_()
    law = torch.distributions.Normal(model(x), model(x).exp())
    return slope(law.log_prob(law.rsample()), x).square().mean()


def attention(model, step):
    x = points(4 + step).requires_grad_()
    h = model[0](x)[None, None]
    return slope(F.scaled_dot_product_attention(h, h, h, dropout_p=0.3), x).square().mean()


def packed(model, step):
    torch.manual_seed(0)
    layer, x = nn.GRU(5, 3).double(), points(12).requires_grad_()
    padded = model[0](x).view(4, 3, 5)
    y, _ = layer(nn.utils.rnn.pack_padded_sequence(padded, [4, 2 + step % 2, 1]))
    return slope(nn.utils.rnn.pad_packed_sequence(y)[0], x).square().mean()


def checkpointed(model, step):
    x = points().requires_grad_()
    y = torch.utils.checkpoint.checkpoint(lambda x: F.dropout(model(x)), x, use_reentrant=False)
    return slope(y, x).square().mean()


def functional_jvp(model, step):
    y, rate = torch.autograd.functional.jvp(model, points(), points(), create_graph=True)
    return (y - rate).square().mean()


APPLIES_A_FUNCTION = pytest.mark.xfail(
    hasattr(torch.utils.checkpoint, "_NoopSaveInputs"), reason="a checkpoint applies a Function"
)


@pytest.mark.parametrize(
    "loss",
    [
        *(labelled, logged, distribution, attention, packed, functional_jvp),
        pytest.param(checkpointed, marks=APPLIES_A_FUNCTION),
    ],
)
def test_other_peoples_habits_compile(loss):
    report = assert_trains_alike(loss, steps=6)
    assert "obstacle" not in report and "ran 0 of" not in report


def test_sparse_tensors_and_dual_numbers_run_as_they_are():
    matrix = torch.eye(6, dtype=torch.float64).to_sparse()

    def loss(model, step):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(model(points()).repeat(1, 2), points())
            rate = torch.autograd.forward_ad.unpack_dual(model(dual)).tangent
        return (matrix @ (rate * model(points()))).square().mean()

    assert "not dense" in assert_trains_alike(loss)


def test_a_backward_pass_frees_the_history_of_what_it_went_through():
    model = network()
    with gg.compiling():
        for _ in range(4):
            hidden = model(points())
            hidden.sum().backward()
            with pytest.raises(RuntimeError, match="second time"):
                hidden.cos().sum().backward()


def test_a_pass_toward_some_leaves_frees_only_what_leads_to_them():
    def loss(model, step):
        hidden = model[1](model[0](points()))
        model[2](hidden).square().sum().backward(inputs=[*model[2].parameters()])
        return hidden.sin().sum()

    assert_trains_alike(loss)


def test_terms_that_are_read_one_by_one_cost_no_second_pass(monkeypatch):
    def loss(model, step):
        if step == 6:
            monkeypatch.setattr(CompiledStage, "derivative", None)
        terms = []
        for rows in (5, 7):
            terms.append(penalty(model, points(rows)) * (rows + step))
            assert terms[-1].item() > 0
        return sum(terms) / 2

    assert_trains_alike(loss, steps=8)


def test_validation_after_each_step_computes_no_gradients(monkeypatch):
    fused, run = [], CompiledStage.run

    def counted(step, *args):
        fused.append(step.fused is not None)
        return run(step, *args)

    def loss(model, step):
        if step == 5:
            monkeypatch.setattr(CompiledStage, "run", counted)
        for _ in range(3):
            assert penalty(model, points()).item() > 0
        return penalty(model, points())

    assert_trains_alike(loss, steps=7)
    assert fused == [False, False, False, True] * 2


class Wrapped:
    """No tensor, but torch functions take it for one."""

    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*(2 * x.tensor if type(x) is cls else x for x in args), **kwargs or {})


def test_wrappers_samplers_and_tests_for_a_history_are_no_obstacles():
    def loss(model, step):
        x = torch.normal(points().requires_grad_(), 0.1)
        first = slope(model(Wrapped(x.sin())), x)
        constant = slope(x, x)
        has_history = first.grad_fn is not None
        assert has_history
        if constant.grad_fn is None:
            first = first + slope(first, x)
        return first.square().mean()

    assert "3 of 4 steps compiled (75%)." in assert_trains_alike(loss)


def test_a_node_that_is_looked_at_is_real():
    def loss(model, step):
        y = model(points()).sin()
        assert isinstance(y.grad_fn, torch.autograd.graph.Node)
        return y.sum()

    assert_trains_alike(loss)


def test_a_comparison_that_a_solver_keeps_making_has_eagers_answer():
    def loss(model, step):
        y = model(points())
        return y.square().sum() * sum(bool(y[0, 0] < n / 40 - 0.5) for n in range(40)) / 40

    assert_trains_alike(loss, steps=6)


def test_a_call_that_has_nothing_to_do_gives_the_tensor_itself():
    def loss(model, step):
        y = model(points())
        assert y.contiguous() is y
        assert y.to(torch.float64) is y
        assert y.expand(6, 2).contiguous().is_contiguous()
        return F.relu(y, True).sum() + F.leaky_relu(y * 2, inplace=True).sum()

    assert_trains_alike(loss)


def test_a_derivative_of_each_of_many_rows_is_probed_once(monkeypatch):
    traces, trace = [], probes.Trace

    def loss(model, step):
        if step == 1:
            monkeypatch.setattr(probes, "Trace", lambda *args: traces.append(1) or trace(*args))
        x = points(20).requires_grad_()
        y = model(x)
        return sum(slope(y[row], x).square().sum() for row in range(20))

    assert_trains_alike(loss, steps=2)
    assert not traces
