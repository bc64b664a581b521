"""A function's Python is never skipped after what it reads has changed."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections import UserDict, defaultdict, deque
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradgrad as gg
from benchmarks.losses.workloads import WORKLOADS
from gradgrad._record.recorder import Recorder
from tests.compile.helpers import assert_as_eager, network, points, slope, strictly

SCALE = 2.0
STEP = 0


class Settings:
    shared = 2.0

    def __init__(self):
        self.own = self.w0 = 2.0

    @property
    def computed(self):
        return self.own + 1

    @classmethod
    def of_class(cls):
        return cls.shared

    def __call__(self, x):
        return x * self.own

    def __getitem__(self, key):
        return getattr(self, key)


class Derived(Settings):
    def __call__(self, x):
        return super().__call__(x) + 1


@dataclass(slots=True)
class Slotted:
    own: float = 2.0


def scaled(x, by=2.0, *, more=1.0):
    return x * by * more * SCALE


def closure():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: x * scale, change


def behind_c_code():
    fn, change = closure()
    call = functools.lru_cache(0)(fn)
    return lambda x: call(x), change


def attribute(make, read, name="own", value=3.0):
    thing = make()
    return lambda x: x * read(thing), lambda: setattr(thing, name, value)


def entry(container, read, key, value=3.0):
    return lambda x: x * read(container), lambda: container.__setitem__(key, value)


def method(container, read, name, *args):
    return lambda x: x * read(container), lambda: getattr(container, name)(*args)


def through_a_local(thing):
    other = [thing][0]
    return other.own


def tensor(change):
    state = SimpleNamespace(t=torch.ones(2, dtype=torch.float64))
    return lambda x: x * state.t, lambda: change(state)


class Dotted(dict):
    __getattr__ = dict.__getitem__


def local_with(**attributes):
    vars(local := threading.local()).update(attributes)
    return local


def context_variable(change):
    (variable := ContextVar("settings")).set(Settings())
    return lambda x: x * variable.get().own, lambda: change(variable)


def weak_reference():
    reference = weakref.ref(settings := Settings())
    return lambda x: x * reference().own, lambda: setattr(settings, "own", 3.0)


def dict_view():
    view = (table := {"a": 2.0}).values()
    return lambda x: x * sum(view), lambda: table.update(a=3.0)


def getter():
    settings, own = Settings(), attrgetter("own")
    return lambda x: x * own(settings), lambda: setattr(settings, "own", 3.0)


def class_attribute():
    thing = type("Own", (), {"weight": 2.0})()
    return lambda x: x * thing.__class__.weight, lambda: setattr(type(thing), "weight", 3.0)


def optional(thing):
    try:
        return thing.gain
    except AttributeError:
        return 1.0


CASES = {
    "thread local": lambda: attribute(lambda: local_with(own=2.0), lambda s: s.own),
    "context variable": lambda: context_variable(lambda v: v.set(SimpleNamespace(own=3.0))),
    "inside a context variable": lambda: context_variable(lambda v: setattr(v.get(), "own", 3.0)),
    "shared memory": lambda: attribute(lambda: ctypes.c_double(2), lambda s: s.value, "value"),
    "weak reference": weak_reference,
    "attrgetter": getter,
    "dict view": dict_view,
    "dotted dict": lambda: entry(Dotted(a=2.0), lambda d: d.a, "a"),
    "closure": closure,
    "closure behind C code": behind_c_code,
    "attribute": lambda: attribute(Settings, lambda s: s.own),
    "attribute of a local": lambda: attribute(Settings, through_a_local),
    "float to int": lambda: attribute(Settings, lambda s: type(s.own) is int, value=2),
    "property": lambda: attribute(Settings, lambda s: s.computed),
    "shadowed class attribute": lambda: attribute(Settings, lambda s: s.shared, "shared"),
    "shadowed method": lambda: attribute(Settings, lambda s: s.of_class(), "of_class", lambda: 5),
    "call": lambda: attribute(Settings, lambda s: s(1.0)),
    "super": lambda: attribute(Derived, lambda s: s(1.0)),
    "class": lambda: attribute(Settings, lambda s: s(1.0), "__class__", Derived),
    "special method": lambda: attribute(Settings, lambda s: s["own"]),
    "slot": lambda: attribute(Slotted, lambda s: s.own),
    "getattr default": lambda: attribute(Settings, lambda s: getattr(s, "new", 1.0), "new"),
    "hasattr": lambda: attribute(Settings, lambda s: 1 + hasattr(s, "new"), "new"),
    "computed name": lambda: attribute(Settings, lambda s: getattr(s, "w" + str(0)), "w0"),
    "vars": lambda: attribute(Settings, lambda s: vars(s)["own"]),
    "__dict__": lambda: attribute(Settings, lambda s: s.__dict__["own"]),
    "format": lambda: attribute(Settings, lambda s: float("{0.own}".format(s))),  # noqa: UP030, UP032
    "dict": lambda: entry({"a": 2.0}, lambda d: d["a"], "a"),
    "dict get": lambda: entry({}, lambda d: d.get("a", 2.0), "a"),
    "dict values": lambda: entry({"a": 2.0}, lambda d: sum(d.values()), "b"),
    "dict unpacked": lambda: entry({"by": 2.0}, lambda d: scaled(1.0, **d), "by"),
    "membership": lambda: entry({}, lambda d: 1 + ("a" in d), "a"),
    "tuple key": lambda: entry({(0, 1): 2.0}, lambda d: d[0, 1], (0, 1)),
    "defaultdict": lambda: entry(defaultdict(float, a=2.0), lambda d: d["a"], "a"),
    "UserDict": lambda: entry(UserDict(a=2.0), lambda d: d["a"], "a"),
    "nested": lambda: entry({"a": [{"b": 2.0}]}, lambda d: d["a"][0]["b"], "a", [{"b": 3.0}]),
    "list": lambda: entry([1.0, 2.0], lambda items: items[1], 1),
    "last of a list": lambda: method([2.0], lambda items: items[-1], "append", 3.0),
    "length": lambda: method([2.0], len, "append", 3.0),
    "deque": lambda: method(deque([2.0]), sum, "append", 3.0),
    "set": lambda: method({1}, len, "add", 2),
    "numpy entry": lambda: entry(np.ones(2), lambda a: float(a[0]), 0),
    "numpy array": lambda: entry(np.ones(2), torch.from_numpy, 0),
    "numpy scalar": lambda: entry([np.float32(2)], lambda a: a[0], 0, np.float32(3)),
    "item of a loop": lambda: attribute(Settings, lambda s: sum(e.own for e in [s])),
    "class of an object": class_attribute,
    "absent, then set": lambda: attribute(Settings, optional, "gain"),
    "attribute of a tensor": lambda: attribute(lambda: torch.ones(()), optional, "gain"),
    "tensor in place": lambda: tensor(lambda s: s.t.mul_(2)),
    "tensor replaced": lambda: tensor(lambda s: setattr(s, "t", s.t * 2)),
    "tensor data": lambda: tensor(lambda s: setattr(s.t, "data", points())),
    "tensor requires grad": lambda: tensor(lambda s: s.t.mul_(2).requires_grad_()),
    "tensor to number": lambda: tensor(lambda s: setattr(s, "t", 4.0)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_noticed(name):
    fn, change = CASES[name]()
    compiled, x = strictly(fn), points()
    before = compiled(x)
    torch.testing.assert_close(before, fn(x))
    change()
    assert not torch.equal(fn(x), before)
    assert_as_eager(compiled, fn, x)


PATCHES = {
    "global": (scaled, sys.modules[__name__], "SCALE", 3.0),
    "defaults": (scaled, scaled, "__defaults__", (3.0,)),
    "keyword defaults": (scaled, scaled, "__kwdefaults__", {"more": 3.0}),
    "function": (lambda x: scaled(x), sys.modules[__name__], "scaled", torch.sin),
    "torch function": (lambda x: torch.tanh(x), torch, "tanh", torch.sin),
    "functional": (nn.ReLU(), F, "relu", lambda x, inplace: x),
    "forward": (nn.ReLU(), nn.ReLU, "forward", lambda self, x: x),
    "class attribute": (lambda x: x * Settings().shared, Settings, "shared", 3.0),
    "class method": (lambda x: x * Settings.of_class(), Settings, "shared", 3.0),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_noticed(name, monkeypatch):
    fn, *patch = PATCHES[name]
    compiled, x = strictly(fn), points()
    before = compiled(x)
    monkeypatch.setattr(*patch)
    assert not torch.equal(fn(x), before)
    assert_as_eager(compiled, fn, x)


@pytest.mark.parametrize("read", [lambda *a: os.environ.get(*a), lambda *a: os.getenv(*a)])
def test_the_environment(read, monkeypatch):
    compiled = strictly(lambda x: x * float(read("A_TEST_SCALE", "2")))
    assert compiled(torch.ones(())) == 2
    monkeypatch.setenv("A_TEST_SCALE", "3")
    assert compiled(torch.ones(())) == 3


def tie(model):
    model[3].weight = nn.Parameter(model[0].weight[:, :1].T.clone())


MODULE_CHANGES = {
    "eval": lambda m: m.eval(),
    "one layer in eval": lambda m: m[1].eval(),
    "option": lambda m: setattr(m[2], "negative_slope", 0.5),
    "new parameter": tie,
    "no bias": lambda m: setattr(m[3], "bias", None),
    "frozen": lambda m: m[0].requires_grad_(False),
    "new layer": lambda m: m.append(nn.Tanh()),
    "swapped layer": lambda m: m.__setitem__(2, nn.Tanh()),
    "hook": lambda m: m[2].register_forward_hook(lambda module, args, y: 2 * y),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda module, args: (args[0].sin(),)),
    "backward hook": lambda m: m[2].register_full_backward_hook(lambda module, g, _: (2 * g[0],)),
    "parametrized": lambda m: nn.utils.parametrizations.orthogonal(m[0]),
    "loaded": lambda m: m.load_state_dict(
        {k: v * 2 for k, v in m.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x)], ids=["module", "closure"])
@pytest.mark.parametrize("name", MODULE_CHANGES)
def test_a_change_to_a_module_is_noticed(name, wrap):
    model, x = network(nn.BatchNorm1d(5), nn.LeakyReLU()), points()
    compiled = strictly(wrap(model))
    compiled(x)
    MODULE_CHANGES[name](model)
    assert_as_eager(compiled, model, x, parameters=model.parameters())


def test_a_global_hook():
    model, x = network(), points()
    compiled = strictly(lambda x: model(x))
    compiled(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y):
        assert_as_eager(compiled, model, x)
    assert_as_eager(compiled, model, x)


def test_a_module_inside_an_operator():
    model, x = network(nn.Softplus()), points()
    slope = gg.grad(model)
    for compiled in (strictly(slope), strictly(lambda x: slope(x))):
        compiled(x)
        model[1].beta *= 2
        assert_as_eager(compiled, slope, x)


def test_a_compiled_module_inside_a_compiled_function():
    inner, x = strictly(network(nn.Softplus())), points()
    inner.scale = 2.0

    def fn(x):
        return inner(x) * inner.scale

    compiled = strictly(fn)
    for change in (
        lambda: None,
        lambda: setattr(inner, "scale", 3),
        lambda: setattr(inner[1], "beta", 3),
    ):
        change()
        assert_as_eager(compiled, fn, x, parameters=inner.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module():
    model, x = torch.jit.script(network(nn.Dropout(1.0))), points()
    compiled = strictly(lambda x: model(x))
    for training in (True, False):
        assert_as_eager(compiled, model.train(training), x, parameters=model.parameters())


def test_tied_weights():
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    model = nn.Sequential(a, b)

    def fn():
        return sum(p.square().sum() for p in model.parameters())

    compiled = strictly(fn)
    for weight in (b.weight, a.weight, nn.Parameter(torch.ones(2, 2))):
        b.weight = weight
        assert_as_eager(compiled, fn, parameters=model.parameters())


def test_a_registered_twin(monkeypatch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    compiled, factor = strictly(lambda x: Double.apply(x)), [3]
    assert compiled(torch.ones(())) == 2
    gg.register(Double, lambda x: x * factor[0])
    assert compiled(torch.ones(())) == 3
    factor[0] = 4
    assert compiled(torch.ones(())) == 4


def test_modes():
    compiled = strictly(lambda: torch.ones(()) * (1 + torch.is_grad_enabled()))
    assert compiled() == 2
    with torch.no_grad():
        assert compiled() == 1
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("cpu"):
        assert compiled() == 2


def test_arguments_that_are_not_tensors():
    def fn(x, scale, how=torch.sin, settings=None):
        return how(x) * scale * (settings.own if settings else 1)

    compiled, x, settings = strictly(fn), torch.arange(3), Settings()
    for args in ((1,), (1.0,), (2,), (2, torch.cos), (2, lambda x: x), (2, torch.sin, settings)):
        assert_as_eager(compiled, fn, x, *args)
    settings.own = 5.0
    assert_as_eager(compiled, fn, x, 2, torch.sin, settings)


def test_arguments_that_are_told_apart_by_identity():
    first, second = Settings(), Settings()
    compiled = strictly(lambda x, which: x * which.own * (2 if which is first else 3))
    assert [compiled(torch.ones(()), s).item() for s in (second, first, second)] == [6, 4, 6]


def test_models_of_one_kind_share_a_trace():
    def fn(model, x, how):
        return how(model(x)).sum()

    compiled = strictly(fn, max_traces=1)
    for model in (network(), network()):
        assert_as_eager(
            compiled, fn, model, points(), lambda y: y**2, parameters=model.parameters()
        )


class Trainer:
    def __init__(self):
        self.model, self.step, self.history = network(), 0, []
        self.state = {"nu": 0.5, "mu": 2.0, "step": 0}
        self.weight, self.points = torch.ones(()), points()

    def loss(self):
        error = self.model(self.points[::2]) * self.state["nu"] * self.state.get("mu", 1.0)
        return self.weight * error.square().mean()

    def advance(self):
        global STEP
        STEP += 1
        self.step += 1
        self.state["step"] += 1
        self.history.append(self.step)
        self.weight, self.points = self.weight * 2, points()


def test_what_was_not_read_may_change():
    trainer = Trainer()
    compiled = strictly(trainer.loss, max_traces=1)
    optimizer = torch.optim.Adam(trainer.model.parameters())
    for _ in range(3):
        assert_as_eager(compiled, trainer.loss, parameters=trainer.model.parameters())
        compiled().backward()
        optimizer.step()
        trainer.advance()


def test_an_earlier_trace_is_used_again():
    model, x = network(nn.BatchNorm1d(5)), points()
    compiled = strictly(model, max_traces=2)
    for training in (True, False, True, False):
        assert_as_eager(compiled.train(training), model, x)


def test_a_cache_that_is_cleared():
    table = {"a": 2.0}
    cached = functools.cache(lambda: table["a"])
    compiled, x = strictly(lambda x: x * cached()), points()
    cached(), compiled(x)
    table["a"] = 3.0
    cached.cache_clear()
    torch.testing.assert_close(compiled(x), 3 * x)


@pytest.mark.parametrize("name", ["lyapunov", "maml"])
def test_a_pure_function_is_skipped(name, monkeypatch):
    _, loss, args = WORKLOADS[name]()
    compiled = strictly(loss)
    first = compiled(*args)
    monkeypatch.delattr(Recorder, "note")
    assert compiled(*args) == first


def test_a_tensor_that_gains_a_hook_or_a_history_is_noticed():
    compiled = gg.compile(lambda x, y: slope(x * y, x))
    x, y = points().requires_grad_(), points().requires_grad_()
    torch.testing.assert_close([compiled(x, y), compiled(x, 2 * x)], [y, 4 * x])
    x.register_hook(lambda g: 3 * g)
    torch.testing.assert_close(compiled(x, y), 3 * y)
