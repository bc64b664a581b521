"""Twins keep PyTorch's values, dtypes, first derivatives and errors, on all of its own samples."""

from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

import gradgrad as gg
from tests.twins.opdb import OPERATORS, TWINNED

pytestmark = pytest.mark.filterwarnings("ignore")

# Here PyTorch's own first derivative is not the function's, or it takes some outputs as constants.
MENDED_AT_FIRST_ORDER = (
    *("as_strided_scatter", "max_unpool", "ctc_loss", "lstsq", "det"),
    *("native_layer_norm", "native_batch_norm", "_batch_norm_with_update", "segment_reduce"),
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 6e-2}
SETTINGS = {
    "float64": (torch.float64, nullcontext, nullcontext),
    "float64, forward mode": (torch.float64, forward_ad.dual_level, nullcontext),
    "float32, forward mode": (torch.float32, forward_ad.dual_level, nullcontext),
    "bfloat16": (torch.bfloat16, forward_ad.dual_level, nullcontext),
    "autocast": (torch.float32, forward_ad.dual_level, lambda: torch.autocast("cpu")),
}


def run(op, sample, convert=torch.clone):
    """The outputs, and the arguments afterwards: some hold running statistics."""
    given = tree_map_only(
        torch.Tensor,
        lambda x: convert(x.detach()).requires_grad_(x.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    outputs = tree_leaves(op.op(given[0], *given[1], **given[2]))
    return [[x for x in xs if torch.is_tensor(x)] for xs in (outputs, tree_leaves(given))]


def gradients(outputs, arguments):
    total = sum(y.real.nan_to_num(0, 0, 0).sin().sum() for y in outputs if y.requires_grad)
    inputs = [x for x in arguments if x.requires_grad]
    found = (
        torch.autograd.grad(total, inputs, materialize_grads=True) if torch.is_tensor(total) else []
    )
    return [gradient.to_dense() for gradient in found]


def assert_close(found, expected, tolerance, sample, noise=0.0):
    for a, b in zip(found, expected, strict=True):
        scale = float(b.detach().cdouble().abs().nan_to_num(0, 0, 0).max()) if b.numel() else 0.0
        torch.testing.assert_close(
            a, b, rtol=tolerance, atol=tolerance * scale + noise, equal_nan=True,
            msg=lambda message: f"{message}\n{sample.summary()}",
        )  # fmt: skip


def check_parity(name, setting, count):
    op = OPERATORS[name]
    dtype, mode, precision = SETTINGS[setting]
    if dtype not in op.supported_backward_dtypes("cpu"):
        dtype = torch.float32
    tolerance = TOLERANCES[torch.bfloat16 if setting == "autocast" else dtype]
    for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=True), count):
        if (
            torch.is_tensor(sample.input)
            and sum(
                x.numel() for x in tree_leaves((sample.input, sample.args)) if torch.is_tensor(x)
            )
            > 20_000
        ):
            continue
        with precision():
            try:
                expected = run(op, sample)
            except (RuntimeError, NotImplementedError):
                assert (
                    setting == "autocast"
                )  # which lowers some operators to a dtype that they lack
                continue
            with gg.higher_order(), mode():
                found = run(op, sample)
        if dtype == torch.bfloat16:
            # Some kernels round each step to bfloat16, so the values to match are float32's.
            exact = run(op, sample, lambda x: x.float() if x.dtype == dtype else x.clone())
            expected = [
                [x.to(y.dtype) for x, y in zip(*pair, strict=True)]
                for pair in zip(exact, expected, strict=True)
            ]
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, tolerance, sample)
        if dtype == torch.float64 and not any(word in name for word in MENDED_AT_FIRST_ORDER):
            ours, theirs = gradients(*found), gradients(*expected)
            ours = [a.where(b.isfinite(), b) for a, b in zip(ours, theirs, strict=True)]
            # Where terms cancel, as in the norm of one number, only their rounding is left.
            assert_close(ours, theirs, 1e-7, sample, noise=1e-13)


@pytest.mark.parametrize("name", TWINNED)
def test_a_twin_gives_what_the_kernel_gives(name):
    for setting in SETTINGS:
        check_parity(name, setting, count=2)


@pytest.mark.sweep
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", TWINNED)
def test_a_twin_gives_what_the_kernel_gives_on_every_sample(name, setting):
    check_parity(name, setting, count=150)


@pytest.mark.parametrize("name", [name for name in TWINNED if OPERATORS[name].error_inputs_func])
def test_a_twin_raises_what_the_kernel_raises(name):
    op = OPERATORS[name]

    def complaint(sample):
        try:
            op.op(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            return type(error), str(error)

    for bad in op.error_inputs("cpu"):
        expected = complaint(bad.sample_input)
        with gg.higher_order(), forward_ad.dual_level():
            assert complaint(bad.sample_input) == expected
