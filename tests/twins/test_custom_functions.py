import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from gradgrad._autodiff import patches
from gradgrad._diagnose.differences import differentiate
from gradgrad._twins import custom_functions
from gradgrad.errors import DerivativeError


def old_style(name, forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type(name, (Function,), {key: staticmethod(value) for key, value in methods.items()})


def saving_sine(ctx, x):
    ctx.save_for_backward(x)
    return x.sin()


def sine(backward):
    return old_style("Sine", saving_sine, backward)


class OnceSine(Function):
    forward = staticmethod(saving_sine)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


once_sine = OnceSine.apply


class NewSine(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()

    @staticmethod
    def jvp(ctx, t):
        return t * ctx.saved_tensors[0].cos()


new_sine = NewSine.apply


class NewOnceSine(NewSine):
    backward = staticmethod(OnceSine.backward)


class SineSavingCosine(NewSine):
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0].cos())
        ctx.save_for_forward(inputs[0].cos())

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]

    jvp = backward


class Swish(Function):
    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, g):
        x, gate = ctx.saved_tensors
        return g * gate * (1 + x * (1 - gate))


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class NumpySine(Function):
    """It leaves PyTorch, but each derivative is a Function again."""

    @staticmethod
    def forward(ctx, x, phase):
        ctx.save_for_backward(x)
        ctx.phase = phase
        return torch.as_tensor(np.sin(x.detach().numpy() + phase))

    @staticmethod
    def backward(ctx, g):
        return g * NumpySine.apply(ctx.saved_tensors[0], ctx.phase + math.pi / 2), None


class Dropout(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.empty_like(x).bernoulli_(0.5).mul_(2)
        return x * ctx.mask

    @staticmethod
    def backward(ctx, g):
        return g * ctx.mask


class TwoOutputs(Function):
    @staticmethod
    def forward(ctx, x, y, scale):
        order = x.argsort()
        ctx.mark_non_differentiable(order)
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return scale * x * y, order, x.square()

    @staticmethod
    def backward(ctx, g, _, h):
        x, y = ctx.saved_tensors
        needs_x, needs_y, _ = ctx.needs_input_grad
        by_x = ctx.scale * g * y + 2 * h * x
        return by_x if needs_x else None, ctx.scale * g * x if needs_y else None, None


def _masked_by_a_detached_input(ctx, g):
    return g * (ctx.saved_tensors[0].detach() > 0)


def _saving_relu(ctx, x):
    ctx.save_for_backward(x)
    return x.relu()


def sine_saving_cosine_of(copied):
    def forward(ctx, x):
        ctx.slope = copied(x).cos()
        return x.sin()

    return old_style("Sine", forward, lambda ctx, g: g * ctx.slope)


Relu = old_style("Relu", _saving_relu, _masked_by_a_detached_input)

SOUND = {
    "old style": lambda x: sine(lambda ctx, g: g * ctx.saved_tensors[0].cos()).apply(x),
    "new style": lambda x: NewSine.apply(x),
    "alias": new_sine,
    "vmapped": lambda x: torch.vmap(NewSine.apply)(x),
    "old style, vmapped": lambda x: torch.vmap(Swish.apply)(x),
    "saves its output": lambda x: Exp.apply(x),
    "saves an intermediate": lambda x: Swish.apply(x),
    "saves in setup_context": lambda x: SineSavingCosine.apply(x),
    "random mask": lambda x: Dropout.apply(x).sin(),
    "several outputs": lambda x: TwoOutputs.apply(x, x.cos(), 1.5),
    "detaches for a mask": lambda x: Relu.apply(x),
    "saves from new_tensor": sine_saving_cosine_of(lambda x: x.new_tensor(x)).apply,
    "saves from a keyword": sine_saving_cosine_of(lambda x: torch.detach(input=x)).apply,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_function_is_right_in_every_mix(name, device):
    gg.check_derivatives(SOUND[name], torch.randn(3, device=device))


def derivative(f, modes, at=0.9, func=False):
    with gg.higher_order():
        return float(differentiate(f, modes, func=func)(torch.tensor(at).double()).detach())


def test_the_known_faults_have_their_right_values():
    assert derivative(Swish.apply, "RR", 0.6) == pytest.approx(0.4176, abs=1e-4)
    assert derivative(new_sine, "FF") == pytest.approx(-math.sin(0.9))
    assert derivative(lambda s: NumpySine.apply(s, 0.0), "RRR") == pytest.approx(-math.cos(0.9))


def _under_no_grad(ctx, g):
    with torch.no_grad():
        slope = ctx.saved_tensors[0].cos()
    return g * slope


def _through_numpy(ctx, g):
    return g * torch.as_tensor(np.cos(ctx.saved_tensors[0].numpy()))


def _into_a_buffer(ctx, g):
    slope = torch.zeros_like(g)
    slope[None].copy_(ctx.saved_tensors[0].detach().cos())
    return g * slope


def _recomputing(ctx, g):
    with torch.enable_grad():
        x = ctx.saved_tensors[0].detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, g, create_graph=True)[0]


def _like_an_extension(ctx, g):
    (x,) = ctx.saved_tensors
    with torch._C.DisableTorchFunction(), torch.no_grad():
        result = g * x.cos()
    return result.contiguous()


def _saving_an_array(ctx, x):
    ctx.slope = np.cos(x.detach().numpy())
    return x.sin()


def _saving_in_place(ctx, x):
    ctx.slope = x.clone().cos_()
    return x.sin()


UNSOUND = {
    "once_differentiable": OnceSine,
    "once_differentiable, new style": NewOnceSine,
    "detach": sine(lambda ctx, g: g * ctx.saved_tensors[0].detach().cos()),
    "detach_": sine(lambda ctx, g: g * ctx.saved_tensors[0].clone().detach_().cos()),
    "data": sine(lambda ctx, g: g * ctx.saved_tensors[0].data.cos()),
    "item": sine(lambda ctx, g: g * math.cos(ctx.saved_tensors[0].item())),
    "no_grad": sine(_under_no_grad),
    "numpy": sine(_through_numpy),
    "buffer": sine(_into_a_buffer),
    "recomputes": sine(_recomputing),
    "extension": sine(_like_an_extension),
    "saves an array": old_style(
        "Sine", _saving_an_array, lambda ctx, g: g * torch.as_tensor(ctx.slope)
    ),
    "saves from asarray": sine_saving_cosine_of(
        lambda x: torch.asarray(x, copy=True, requires_grad=False)
    ),
    "saves in place": old_style("Sine", _saving_in_place, lambda ctx, g: g * ctx.slope),
}


@pytest.mark.parametrize("outer", [torch.square, torch.neg])
@pytest.mark.parametrize("name", UNSOUND)
def test_a_missing_derivative_is_refused_once_it_is_needed(name, outer):
    function = UNSOUND[name]

    def f(s):
        return outer(function.apply(s)) + s**3

    assert derivative(f, "R") == pytest.approx(derivative(lambda s: outer(s.sin()) + s**3, "R"))
    with pytest.raises(DerivativeError, match=rf"gg\.register\({function.__name__},"):
        derivative(f, "RR")


@pytest.mark.parametrize("modes", ["RR", "RF", "FF"])
@pytest.mark.parametrize("name", ["once_differentiable", "detach", "saves in place"])
def test_the_refusal_holds_under_torch_func(name, modes):
    with pytest.raises(DerivativeError, match=r"gg\.register"):
        derivative(lambda s: UNSOUND[name].apply(s) ** 2 + s**3, modes, func=True)


def test_the_refusal_names_the_class_and_its_line_after_the_block_has_ended():
    x = torch.tensor(0.9, requires_grad=True)
    with gg.higher_order():
        (slope,) = torch.autograd.grad(once_sine(x) ** 2, x, create_graph=True)
    line = OnceSine.backward.__wrapped__.__code__.co_firstlineno - 3
    with pytest.raises(DerivativeError, match=rf"OnceSine, defined at .*functions.py:{line},"):
        slope.backward()


def test_a_derivative_that_avoids_the_function_is_not_refused():
    x, w = (torch.tensor(value, requires_grad=True) for value in (0.9, 2.0))
    with gg.higher_order():
        (slope,) = torch.autograd.grad(OnceSine.apply(x) + w * x**2, x, create_graph=True)
        assert torch.autograd.grad(slope, w)[0] == pytest.approx(1.8)


def test_an_alias_of_a_c_apply_is_guarded(monkeypatch):
    """From PyTorch 2.14, every alias is of this kind."""
    wrap = custom_functions._wrap_context_constructor
    only = [patches._Patch(torch.autograd.function.BackwardCFunction, "__init__", wrap)]
    monkeypatch.setattr(patches._for_twins, "_patches", only)
    c_apply = vars(torch._C._FunctionBase)["apply"]
    swish, once = (c_apply.__get__(None, function) for function in (Swish, OnceSine))
    assert derivative(swish, "RR", 0.6) == pytest.approx(0.4176, abs=1e-4)
    with pytest.raises(DerivativeError, match="OnceSine"):
        derivative(once, "RR")


@pytest.mark.usefixtures("registry")
@pytest.mark.parametrize("modes", ["RR", "FF"])
def test_a_registered_twin_replaces_the_function_inside_the_block_only(modes):
    gg.register(OnceSine, torch.sin)
    value = derivative(lambda s: OnceSine.apply(s) ** 2 + s**3, modes)
    assert value == pytest.approx(4.9456, abs=1e-4)
    x = torch.ones(1, requires_grad=True)
    assert OnceSine.apply(x).grad_fn.name() == "OnceSineBackward"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_are_right_when_backward_follows_the_block(reentrant, device):
    model = nn.Sequential(nn.Linear(1, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 1))
    model.double().to(device)
    x = torch.randn(5, 1, dtype=torch.float64, device=device, requires_grad=True)

    def gradient(f):
        with gg.higher_order():
            u = f(x)
            for _ in range(2):
                (u,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        return torch.autograd.grad(u.square().sum(), model[0].weight)

    def swished(x):
        return Swish.apply(model(x))

    checkpointed = gradient(lambda x: checkpoint(swished, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, gradient(lambda x: nn.functional.silu(model(x))))


def test_module_backward_hooks_do_not_get_in_the_way():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda *_: None)
    assert derivative(layer, "RRR", 0.0) == pytest.approx(-2)
