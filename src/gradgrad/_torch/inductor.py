"""Compiling a function of tensors and sizes with Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from gradgrad._torch.isolation import untraced

Run = Callable[[Sequence[Tensor], tuple[int, ...]], Sequence[Tensor]]

_OPTIONS = {
    "triton.cudagraphs": False,
    # PyTorch's own random kernels give the same draws as the other back ends.
    "fallback_random": True,
    # A pattern matches a call whatever keywords it has, and its replacement leaves them out. So
    # `add(a @ b, c, alpha=k)` becomes `addmm(c, a, b)`. Fusion does not depend on the patterns.
    "pattern_matcher": False,
    # This pass takes `x * 0` for 0, and so hides a NaN.
    "joint_graph_constant_folding": False,
}


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With `beta=0`, PyTorch does not read the bias, while Inductor may multiply its NaN by 0."""
    return alpha * torch.mm(a, b) if isinstance(beta, int | float) and not beta else NotImplemented


def compile_with_inductor(
    function: Run,
    inputs: Sequence[Any],
    shapes: Callable[..., list[tuple[int, ...]]],
    sizes: tuple[int, ...],
) -> tuple[Callable[..., bool], Run]:
    """`function`, compiled for row-major tensors, and a test of the sizes that it serves.

    Each of `inputs` has a dtype and a device, and `shapes(sizes)` gives their shapes.
    """
    env = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=env)
    symbolic: list[Any] = [
        env.create_symintnode(
            env.create_symbol(size, ConstantSource(f"size{index}"), DimDynamic.DYNAMIC), hint=size
        )
        for index, size in enumerate(sizes)
    ]
    count = len(sizes)

    def flat(*args: Any) -> Sequence[Tensor]:
        return list(function(args[count:], args[:count]))

    # Inductor keeps its state in globals. `torch.compile` holds the same lock.
    with compile_lock, untraced(), torch.inference_mode(False), torch.no_grad():
        with mode:
            examples = [
                torch.empty(shape, dtype=value.dtype, device=value.device)
                for value, shape in zip(inputs, shapes(symbolic), strict=True)
            ]
        rules: Any = {torch.ops.aten.addmm.default: _addmm}
        module = make_fx(flat, rules, tracing_mode="symbolic")(*symbolic, *examples)
        with tracing(TracingContext(mode)):
            compiled: Any = compile_fx(module, [*symbolic, *examples], config_patches=_OPTIONS)
    assumed = env.produce_guards_expression(symbolic, ignore_static=False)

    def fits(sizes: tuple[int, ...]) -> bool:
        return assumed is None or env.evaluate_guards_expression(assumed, sizes)

    def run(tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        return compiled(*sizes, *tensors)

    return fits, run
