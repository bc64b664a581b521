"""PyTorch's own lists of operators and layers, against finite differences."""

import pytest
import torch

import gradgrad as gg
from gradgrad._diagnose import audit
from gradgrad._diagnose.differences import every_mix
from tests.twins.opdb import LAYERS, OPERATORS, TWINNED, layer_cases, operator_cases
from tests.twins.sweep import outcome

# All that is not right, with its outcome. docs/limits.md gives the reasons.
LISTED = {
    **dict.fromkeys(["bfloat16", "half", "float", "cfloat", "chalf"], "no oracle"),
    "linalg.norm.subgradients_at_zero": "raises",
    "as_strided.partial_views": "raises",
    **dict.fromkeys(["normal", "normal.number_mean"], "wrong"),
    **dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"], "raises"),
    **dict.fromkeys(["linalg.eig", "tensor_split", "native_dropout_backward"], "raises"),
    "nn.functional.alpha_dropout": "raises",
}
SLOW = {"nn.functional.ctc_loss", "grid_sampler_2d", "grid_sampler_3d", "nn.functional.grid_sample"}


def check(name, cases):
    with gg.higher_order():
        status, detail = outcome(cases)
    assert status == LISTED.get(name, "right"), detail


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator(name):
    check(name, operator_cases(name))


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(name):
    check(name, layer_cases(name))


@pytest.mark.parametrize("name", [name for name in TWINNED if name not in SLOW])
def test_each_twin_in_the_mixes_that_fail_most(name):
    with gg.higher_order():
        status, detail = outcome(operator_cases(name, 2), ["R", "RR", "RF", "RRR", "RFF"])
    assert status == "right", detail


def statuses(name, device, mixes):
    with gg.higher_order():
        found = audit.verdicts(audit.LAYERS[name], device, mixes)
    return {verdict.modes: verdict.error or verdict.status for verdict in found}


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm2d", "Conv2d", "ConvTranspose2d"])
def test_the_commonest_layers_to_order_five_in_reverse(name, device):
    mixes = ["R" * order for order in range(1, 6)]
    assert statuses(name, device, mixes) == dict.fromkeys(mixes, "right")


@pytest.mark.sweep
@pytest.mark.parametrize("name", audit.LAYERS)
def test_the_main_layers_to_order_five(name, device):
    mixes = [*every_mix(3), "RRRR", "FRRR", "RFRF", "RRRRR", "RRFRR", "RFFFF"]
    assert statuses(name, device, mixes) == dict.fromkeys(mixes, "right")


def test_the_sweep_finds_pytorchs_own_faults():
    assert outcome(operator_cases("linalg.solve", 1)).status == "wrong"
    assert outcome(operator_cases("nn.functional.hardsigmoid", 1)).status == "raises"


def penalty(case):
    def loss(*inputs):
        total = sum(y.real.nan_to_num(0, 0, 0).sin().sum() for y in case.f(*inputs))
        slopes = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
        return total + sum(slope.square().sum() for slope in slopes)

    return loss


def check_compiled(name):
    case = operator_cases(name, 2)[-1]
    inputs = [x.clone().requires_grad_() for x in case.inputs]

    def step(loss):
        value = loss(*inputs)
        gradients = torch.autograd.grad(value, inputs, materialize_grads=True)
        return value, [gradient.to_dense() for gradient in gradients]

    expected = step(gg.higher_order()(penalty(case)))
    compiled = gg.compile(penalty(case), strict=name not in RUN_EAGERLY)
    torch.testing.assert_close(step(compiled), expected, equal_nan=True)


# PyTorch's rules for these read data, or cannot run without it. docs/limits.md lists them.
RUN_EAGERLY = {
    *("nn.functional.ctc_loss", "_segment_reduce.lengths", "_segment_reduce.offsets"),
    *("combinations", "index_reduce.prod", "scatter_reduce.prod", "linalg.lstsq"),
    "as_strided_scatter",  # Of an input, whose place in its storage a recording does not keep.
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TWINNED)
def test_every_twin_compiles(name):
    check_compiled(name)


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "embedding_bag", "pdist", "mish"])
def test_common_twins_compile(name):
    check_compiled(f"nn.functional.{name}")
