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
        module = make_fx(flat, tracing_mode="symbolic")(*symbolic, *examples)
        # PyTorch's own random kernels give the same draws as the other back ends.
        options = {"triton.cudagraphs": False, "fallback_random": True}
        with tracing(TracingContext(mode)):
            compiled: Any = compile_fx(module, [*symbolic, *examples], config_patches=options)
    assumed = env.produce_guards_expression(symbolic, ignore_static=False)

    def fits(sizes: tuple[int, ...]) -> bool:
        return assumed is None or env.evaluate_guards_expression(assumed, sizes)

    def run(tensors: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        return compiled(*sizes, *tensors)

    return fits, run
