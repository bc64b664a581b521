"""Compiled modules and methods, copies, threads, forks and interruptions."""

import copy
import gc
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

import gradgrad as gg
from gradgrad._torch.interception import in_dispatch_mode
from tests.compile.helpers import assert_as_eager, network, penalty, points, strictly


class Problem(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network(nn.BatchNorm1d(5), nn.Tanh())
        self.register_buffer("scratch", torch.ones(1), persistent=False)
        self.bound = strictly(self.forward)

    def forward(self, x):
        return penalty(self.net, x)

    @gg.compile(strict=True, max_traces=1)
    def decorated(self, x):
        return penalty(self.net, x)


@gg.compile
def doubled(x):
    return 2 * x


def test_a_compiled_module_is_a_module_with_the_same_state():
    model = Problem()
    compiled = strictly(model)
    assert isinstance(compiled, nn.Module)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert list(compiled.parameters()) == list(model.parameters())
    other, holder = nn.Sequential(Problem()), nn.Sequential(compiled)
    assert list(holder.state_dict()) == list(other.state_dict())
    holder.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.state_dict(), other[0].state_dict())
    holder.eval()
    assert not (compiled.training or model.training or model.net.training)
    assert compiled.net is model.net


def test_moving_a_compiled_module():
    model = network()
    compiled = strictly(model)
    assert_as_eager(compiled, model, points(), parameters=model.parameters())
    assert compiled.to(torch.float32) is compiled
    assert_as_eager(compiled, model, points().float(), parameters=model.parameters())
    compiled.double()
    assert_as_eager(
        partial(penalty, compiled), partial(penalty, model), points(), parameters=model.parameters()
    )


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("entry", ["forward", "bound", "decorated"])
def test_a_copy_trains_its_own_parameters(duplicate, entry):
    first, x = strictly(Problem()), points()
    getattr(first, entry)(x)
    second = duplicate(first)
    second.net[0].weight.data.mul_(2)
    assert_as_eager(
        getattr(second, entry), partial(penalty, second.net), x, parameters=second.parameters()
    )
    assert not torch.equal(first(x), second(x))


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_each_instance_has_its_own_traces_and_can_be_freed():
    for activation in (nn.Tanh(), nn.Softplus()):
        problem = Problem()
        problem.net[2] = activation
        assert_as_eager(problem.decorated, problem, points(), parameters=problem.parameters())
        assert "compiled" in problem.decorated.explain(points())
    alive = weakref.ref(problem.net[0].weight)
    del problem
    for _ in range(3):
        gc.collect()
    assert alive() is None


def test_threads():
    model = network()
    compiled = strictly(partial(penalty, model), max_traces=1)

    def work(rows):
        for _ in range(5):
            assert_as_eager(
                compiled, partial(penalty, model), points(rows), parameters=model.parameters()
            )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2, 10)))
    assert not in_dispatch_mode()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_in_forked_workers():
    doubled(torch.ones(3))
    rows = [torch.ones(n) for n in (2, 1)]
    loader = DataLoader(
        rows, None, collate_fn=doubled, num_workers=1, multiprocessing_context="fork"
    )
    assert [batch.tolist() for batch in loader] == [[2, 2], [2]]


def test_functional_call_on_a_recurrent_layer():
    model = nn.GRU(2, 3).double()

    def fn(x):
        weights = {name: 2 * w for name, w in model.named_parameters()}
        return torch.func.functional_call(model, weights, x)

    assert_as_eager(strictly(fn), fn, points(), parameters=model.parameters())


def test_packed_sequences_as_an_argument():
    model = nn.GRU(2, 3).double()

    def fn(packed):
        return model(packed)[1]

    compiled = strictly(fn)
    for lengths in ([4, 3, 2], [5, 2, 2], [4, 4]):
        padded = torch.randn(5, len(lengths), 2, dtype=torch.float64)
        assert_as_eager(
            compiled, fn, pack_padded_sequence(padded, lengths), parameters=model.parameters()
        )
