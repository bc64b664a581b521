"""Every rule against PyTorch's kernel, on PyTorch's own samples and on special values."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from gradgrad._backend.lower.rules import RULES
from gradgrad._backend.prune import first_data_size
from gradgrad._trace.refusal import Untraceable
from tests.backend.harness import Compiled, narrower_targets

pytestmark = pytest.mark.usefixtures("on_each_target")

aten = torch.ops.aten
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.3,
    2.5,
    30.0,
    -30.0,
    200.0,
    -200.0,
    1e-30,
    math.inf,
    -math.inf,
    math.nan,
]

UNARY = {
    **{name: getattr(torch, name) for name in (
        "neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "log2",
        "log10", "tanh", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh",
        "acosh", "atanh", "erf", "erfc", "floor", "ceil", "trunc", "round", "sign", "sigmoid",
        "relu", "isnan", "isinf", "logical_not",
    )},
    **{name: getattr(F, name) for name in (
        "silu", "softplus", "mish", "elu", "selu", "leaky_relu", "hardtanh",
    )},
    **{f"pow {n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.7, 11)},
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.5, 2.0),
    "softplus beta": lambda x: F.softplus(x, beta=-3, threshold=5),
    "clamp": lambda x: x.clamp(-0.5, 1),
    "rsub": lambda x: torch.rsub(x, 3, alpha=2),
    "to bool": lambda x: x.bool(),
    "to float32": lambda x: x.float(),
}  # fmt: skip

BINARY = {
    **{name: getattr(torch, name) for name in (
        "add", "sub", "mul", "div", "pow", "atan2", "maximum", "minimum", "lt", "le", "gt", "ge",
        "eq", "ne", "logical_and", "logical_or", "clamp_min", "clamp_max",
    )},
    "lerp": lambda x, y: torch.lerp(x, y, 0.8),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=0.5),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -math.inf),
    "tanh_backward": aten.tanh_backward,
    "sigmoid_backward": aten.sigmoid_backward,
    "threshold_backward": lambda g, x: aten.threshold_backward(g, x, 0),
    "leaky_relu_backward": lambda g, x: aten.leaky_relu_backward(g, x, 0.1, False),
    "softplus_backward": lambda g, x: aten.softplus_backward(g, x, 2, 20),
    "silu_backward": aten.silu_backward,
    "softmax": lambda x, y: torch.stack([x, y], 1).softmax(1),
    "safe softmax": lambda x, y: aten._safe_softmax(torch.stack([x, y], 1), 1),
    "log_softmax": lambda x, y: torch.stack([x, y], 1).log_softmax(1),
    "logsumexp": lambda x, y: torch.stack([x, y], 1).logsumexp(1),
    "amax": lambda x, y: torch.stack([x, y], 1).amax(1),
    "amin": lambda x, y: torch.stack([x, y], 1).amin(1),
}  # fmt: skip


def assert_same_at_special_values(function, *args):
    compiled = Compiled(function, *args)
    assert not compiled.left_to_pytorch
    torch.testing.assert_close(compiled()[0], function(*args), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNARY)
def test_unary_special_values(name, dtype):
    assert_same_at_special_values(UNARY[name], torch.tensor(SPECIAL * 32, dtype=dtype))


@pytest.mark.parametrize("name", BINARY)
def test_binary_special_values(name):
    pairs = torch.tensor(list(itertools.product(SPECIAL, repeat=2)) * 32)
    assert_same_at_special_values(BINARY[name], *pairs.T.contiguous())


def test_a_product_with_zero_keeps_its_nan():
    x = torch.tensor([1.0, math.inf, math.nan] * 30)
    assert_same_at_special_values(lambda x: x * 0 + x * torch.zeros_like(x), x)


def test_mixed_dtypes_promote_as_in_pytorch():
    def mixed(single, double, count, flag):
        return (
            single * double + count,
            single * count[0] + flag,
            count > 2.5,
            count * flag - 1,
            single == 0.1,
        )

    args = torch.full((70,), 0.1), torch.randn(70).double(), torch.arange(70), torch.rand(70) > 0.5
    assert not Compiled(mixed, *args).check().left_to_pytorch


def test_every_rule_names_an_operator():
    packets = {name.split(".")[1] for name in RULES}
    assert [name for name in packets if not hasattr(aten, name)] == []


# PyTorch's names for the functions that reach the rules, where they differ from ATen's.
COMPOSITES = """
    __getitem__ __rdiv__ __rmatmul__ __rpow__ __rsub__ bool chunk cross_entropy diff double einsum
    flatten hstack inner kron layer_norm linear log_softmax long matmul movedim mT narrow norm
    inv inv_ex logdet lu_factor lu_factor_ex lu_solve slogdet solve solve_ex
    nll_loss normalize outer prelu relu6 selu softmax square T tensordot unflatten vector_norm where
"""


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
def test_pytorchs_own_samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    names = {name.split(".")[1].strip("_") for name in RULES}.union(COMPOSITES.split())
    entries = [
        entry
        for entry in op_db
        if entry.name.split(".")[-1] in names
        and "empty" not in entry.name
        and dtype in entry.supported_dtypes("cpu")
    ]
    assert sum(check_samples(entry, dtype) for entry in entries) > len(entries)


def check_samples(entry, dtype):
    """How many samples reached native code."""
    wants_gradient = entry.supports_autograd and dtype.is_floating_point
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=wants_gradient))
    checked = 0
    for sample in samples[:: len(samples) // 12 + 1]:

        def function(sample=sample):
            result = entry.op(sample.input, *sample.args, **sample.kwargs)
            if isinstance(result, torch.Tensor) and result.requires_grad and result.dtype == dtype:
                return result.square().sum(), result
            return result

        try:
            function()
            compiled = Compiled(function)
        except (Untraceable, RuntimeError):  # not a sample of this dtype, or not one to trace
            continue
        if not first_data_size(compiled.graph) and compiled.regions:
            compiled.check()
            checked += 1
    return checked


@pytest.mark.parametrize("rows", [3, 200])
def test_a_number_as_the_values_or_the_index(rows):
    def counted(x, index):
        degrees = x.new_zeros(7).index_add(0, index, x.new_ones(()).expand(index.shape))
        return degrees, x[torch.zeros_like(index)], x[torch.tensor(1)]

    Compiled(counted, torch.randn(rows, 4), torch.randint(7, (rows,))).check()


@pytest.mark.parametrize("ends", [(1, 2), (0, 1, 2, 0), (-1, 3, 1, -2), (0, 0, 0, 0, 1, 1)])
def test_padding(ends):
    def padded(x):
        return F.pad(x, ends, value=0.5).sin().sum()

    assert not Compiled(padded, torch.randn(40, 5, 3, requires_grad=True)).check().left_to_pytorch


@pytest.mark.parametrize("target", [None, *narrower_targets()], ids=lambda t: t and t.cpu)
@pytest.mark.parametrize("other", [torch.bool, torch.int64, torch.float32], ids=str)
def test_narrow_and_wide_dtypes_share_a_tile_of_any_size(other, target):
    def mixed(x, given):
        peaks = (x @ x.T).amax(-1) * given
        return peaks > 3, (peaks > 3).to(other)

    for rows in (12, 24, 70):
        x, given = torch.randn(rows, 6).double(), torch.randint(2, (rows,)).to(other)
        Compiled(mixed, x, given, target=target, dynamic=False).check()


@pytest.mark.parametrize("ends", [(1, -1), (-1, 1), (2, -1), (-1, 2)])
def test_padding_that_crops_all_of_an_axis(ends):
    x = torch.randn(40, 1, 3, requires_grad=True)
    Compiled(lambda x: F.pad(x, (0, 0, *ends), value=0.5).sin().sum(), x).check()


def test_a_reshape_whose_sizes_divide_only_by_luck():
    def f(x):
        v = x[:, 1:] * 2
        return v.reshape(-1, v.shape[0])[:, 1:].sum()

    compiled = gg.compile(f, strict=True)
    for rows in 251, 3, 2:
        assert compiled(torch.ones(rows, 4, requires_grad=True)) == 6 * (rows - 1)
