"""PyTorch's own lists of operators and layers, as small float64 cases.

A case is a function of some tensors that returns a list of tensors, so any way of taking
derivatives can be run over all of them.
"""

import warnings
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

LARGEST = 2_000
"""The most numbers that a case may hold, unless its operator has no smaller sample."""


class Case(NamedTuple):
    f: Callable[..., list]
    inputs: list[torch.Tensor]
    description: str


def _full_name(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


OPERATORS = {
    _full_name(op): op
    for op in op_db
    if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
}

_FUNCTIONAL = """
    conv1d conv2d conv3d gelu
    batch_norm conv_transpose1d conv_transpose2d conv_transpose3d cosine_embedding_loss
    cosine_similarity cross_entropy ctc_loss embedding embedding_bag glu grid_sample hardsigmoid
    huber_loss instance_norm layer_norm max_unpool1d max_unpool2d max_unpool3d mish mse_loss
    multi_margin_loss multilabel_margin_loss normalize pairwise_distance pdist rms_norm
    soft_margin_loss softmin triplet_margin_loss
"""
_OTHERS = """
    __rpow__ _batch_norm_with_update _native_batch_norm_legit _segment_reduce.lengths
    _segment_reduce.offsets as_strided_scatter cdist cholesky cholesky_inverse combinations copysign
    cumprod dist grid_sampler_2d grid_sampler_3d i0 index_reduce.amax index_reduce.mean
    index_reduce.prod linalg.det linalg.eigvals linalg.eigvalsh linalg.householder_product
    linalg.lstsq linalg.matrix_norm linalg.norm linalg.slogdet linalg.solve linalg.solve_ex
    linalg.tensorsolve linalg.vector_norm log_softmax log_softmax.with_dtype logaddexp logaddexp2
    logcumsumexp logdet logsumexp masked_select native_batch_norm native_layer_norm norm ormqr pow
    prod renorm scatter_reduce.prod sinc softmax softmax.with_dtype special.i0e special.i1
    float_power gather linalg.vander special.i1e std std_mean triangular_solve
"""
TWINNED = [
    name
    for name in [f"nn.functional.{name}" for name in _FUNCTIONAL.split()] + _OTHERS.split()
    if name in OPERATORS
]
"""The operators that meet a twin, but for attention, which has tests of its own."""

LAYERS = {
    f"{info.name}.{'train' if training else 'eval'}": (info, training)
    for info in module_db
    for training in ([True, False] if info.train_and_eval_differ else [True])
    if torch.float64 in info.dtypes
}


def _describe(tree):
    leaves, spec = tree_flatten(tree)
    shapes = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in leaves]
    return str(tree_unflatten(shapes, spec))


def _dense(x):
    return x.to_dense() if isinstance(x, torch.Tensor) and x.layout != torch.strided else x


def _in_double(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _case(call, tree, description):
    """`call(*tree)` as a function of the tensors in `tree` that require grad."""
    leaves, spec = tree_flatten(tree)
    moving = [
        i
        for i, x in enumerate(leaves)
        if isinstance(x, torch.Tensor) and x.requires_grad and x.layout == torch.strided
    ]

    def f(*inputs):
        # Copies, since some operators update their statistics in place.
        filled = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        for i, x in zip(moving, inputs, strict=True):
            filled[i] = x
        outputs = tree_leaves(call(*tree_unflatten(filled, spec)))
        return [_dense(y) for y in outputs if isinstance(y, torch.Tensor)]

    return Case(f, [_in_double(leaves[i].detach()) for i in moving], description)


def _spread(cases, count):
    """At most `count` small cases, evenly spaced so that they differ in their options."""
    sized = [(sum(x.numel() for x in case.inputs), case) for case in cases]
    sized = [(size, case) for size, case in sized if size]
    limit = max(LARGEST, min((size for size, _ in sized), default=0))
    small = [case for size, case in sized if size <= limit]
    if len(small) <= count:
        return small
    return [small[round(i * (len(small) - 1) / max(count - 1, 1))] for i in range(count)]


def _is_a_true_derivative(options):
    """These options ask, by design, for a gradient that is not the function's derivative."""
    return not options.get("scale_grad_by_freq") and all(
        options.get(name) is None for name in ("padding_idx", "max_norm")
    )


@cache
def operator_cases(name, count=6):
    op = OPERATORS[name]

    def case(sample):
        def call(first, args, kwargs):
            return sample.output_process_fn_grad(
                op.gradcheck_wrapper(op.op, first, *args, **kwargs)
            )

        tree = (sample.input, sample.args, sample.kwargs)
        if name == "__rpow__":  # Every sample has a negative base, and so no real value.
            tree = (sample.input, (sample.args[0].abs(),), sample.kwargs)
        return _case(call, tree, _describe(tree))

    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        samples = islice(op.sample_inputs("cpu", torch.float64, requires_grad=True), 400)
        return _spread([case(s) for s in samples if _is_a_true_derivative(s.kwargs)], count)


@cache
def layer_cases(name, count=3):
    info, training = LAYERS[name]

    def case(sample):
        made, given = sample.constructor_input, sample.forward_input
        layer = info.module_cls(*made.args, **made.kwargs).double().train(training)
        if isinstance(layer, LazyModuleMixin):
            layer(*given.args, **given.kwargs)

        def call(state, args, kwargs):
            return torch.func.functional_call(layer, state, tuple(args), kwargs)

        state = dict(layer.named_parameters()) | dict(layer.named_buffers())
        description = f"{layer!r} on {_describe((given.args, given.kwargs))}"
        return _case(call, (state, given.args, given.kwargs), description)

    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
        )
        usable = [
            s
            for s in samples
            if s.forward_input is not None and _is_a_true_derivative(s.constructor_input.kwargs)
        ]
        return _spread([case(s) for s in usable], count)
