"""The public surface, which every release keeps, and the order of the private parts."""

import inspect
import subprocess
import sys
from operator import attrgetter

import pytest

import gradgrad as gg

SIGNATURES = {
    "check": "(fn, /, *args, **kwargs)",
    "check_derivatives": "(f, args, order=3)",
    "compile": "(fn=None, *, backend='auto', strict=False, max_traces=8, cuda_graphs=False)",
    "compiling": "(*, backend='auto', cuda_graphs=False)",
    "curl": "(f)",
    "divergence": "(f, *, dims=None, samples=None, generator=None)",
    "export": "(fn, args, kwargs=None, *, dynamic_shapes=None)",
    "grad": "(f, argnums=0, *, wrt=None, has_aux=False, detach=False)",
    "hessian": "(f)",
    "higher_order": "()",
    "hvp": "(f, primals, tangents)",
    "jacobian": "(f)",
    "jvp": "(f, primals, tangents, *, has_aux=False, detach=False)",
    "laplacian": "(f, *, dims=None, samples=None, generator=None, full=False)",
    "partials": "(f, signature, terms)",
    "register": "(op, replacement)",
    "scan": "(step, carry, xs=None, *, length=None, recompute=False)",
    "stop_gradient": "(tree)",
    "taylor": "(f, x, v, order)",
    "value_and_grad": "(f, argnums=0, *, wrt=None, has_aux=False, detach=False)",
    "vjp": "(f, *primals, has_aux=False)",
    "weight_jacobian": "(residuals, params)",
    "optim.Broyden": "(params, lr=1.0, *, max_iter=20)",
    "optim.GaussNewton": "(params, lr=1.0, *, max_iter=10)",
    "optim.LBFGS": "(params, lr=1.0, *, max_iter=20, history_size=50)",
    "losses.adversarial": (
        "(loss, at, epsilon, *, norm=2, dim=None, steps=1, step_size=None, mask=None, detach=True)"
    ),
    "losses.gradient_penalty": (
        "(f, x, *, target=0.0, one_sided=False, reduction='mean', return_output=False)"
    ),
    "losses.jacobian_penalty": "(f, x, *, samples=None, generator=None, reduction='mean')",
}
ERRORS = {
    "errors.DerivativeError": (RuntimeError,),
    "errors.NotDifferentiableError": (gg.errors.DerivativeError, NotImplementedError),
    "errors.RowsCoupledError": (gg.errors.DerivativeError,),
    "errors.StaleGraphError": (gg.errors.DerivativeError,),
}
# Each imports only those after it. tests/test_architecture.py holds the source to that.
PARTS = """
_run
_diagnose _export _optim _compile _rewrite _record _losses _operators _taylor _twins _scan _trace
_backend _parallel _autodiff _effects _ir _torch
"""


def public(module):
    return {name for name in dir(module) if not name.startswith("_")}


def test_the_public_names_are_these_and_no_others():
    inner = {
        f"{part}.{name}"
        for part in ("losses", "optim", "errors")
        for name in public(getattr(gg, part))
    }
    assert public(gg) == set(gg.__all__)
    assert public(gg) | inner == {*SIGNATURES, *ERRORS, "losses", "optim", "errors"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(attrgetter(name)(gg)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


@pytest.mark.parametrize("name", ERRORS)
def test_error_class(name):
    assert attrgetter(name)(gg).__bases__ == ERRORS[name]


IMPORTING = """
import sys, torch
owners = torch, torch.Tensor, torch.autograd, torch.autograd.Function, torch.autograd.Variable
owners += torch.nn.functional, torch.nn.Module, torch.nn.parallel.DistributedDataParallel
before = [dict(vars(owner)) for owner in owners]
import gradgrad
for owner, attributes in zip(owners, before):
    assert all(vars(owner)[name] is value for name, value in attributes.items()), owner
assert not torch.overrides.has_torch_function((torch.ones(1),))
assert not {"sympy", "llvmlite", "torch._dynamo"} & set(sys.modules)
"""


def test_importing_changes_nothing_in_pytorch_and_loads_no_compiler():
    subprocess.run([sys.executable, "-c", IMPORTING], check=True)
