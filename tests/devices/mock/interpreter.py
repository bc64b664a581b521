"""Runs the Triton kernels that Inductor writes in Triton's interpreter, on the mock's memory."""

import ast
import runpy
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import torch

_BLOCKS = {"XBLOCK": 256, "YBLOCK": 16, "ZBLOCK": 4, "R0_BLOCK": 64}


class _Libdevice:
    """NVIDIA's elementary functions, which the interpreter lacks, from PyTorch."""

    def __getattr__(self, name):
        from triton.language import tensor
        from triton.runtime.interpreter import TensorHandle

        def function(*operands):
            data = getattr(torch, name)(*(torch.tensor(x.handle.data) for x in operands)).numpy()
            return tensor(TensorHandle(data, operands[0].handle.dtype), operands[0].type)

        return function


class Kernel:
    """Stands in for what `AsyncCompile.triton` gives."""

    launches = 0

    def __init__(self, name, source, **_):
        module = ast.parse(source)
        # The other decorators tune the kernel, and the bare calls look for a driver.
        module.body = [line for line in module.body if not isinstance(line, ast.Expr)]
        module.body[-1].decorator_list = module.body[-1].decorator_list[-1:]
        with NamedTemporaryFile("w", suffix=".py") as file:
            file.write(ast.unparse(module))
            file.flush()
            self._kernel = runpy.run_path(file.name)[name]
            self._kernel.fn.__globals__["libdevice"] = _Libdevice()
            self._kernel.rewrite()  # It reads the source again.

    def run(self, *args, stream):
        Kernel.launches += 1
        names = self._kernel.arg_names
        given = dict(zip(names, args, strict=False))
        blocks = {name: size for name, size in _BLOCKS.items() if name in names}
        axes = [axis for axis in "XYZ" if f"{axis}BLOCK" in blocks]
        grid = tuple(-(-given[f"{axis.lower()}numel"] // blocks[f"{axis}BLOCK"]) for axis in axes)
        self._kernel[grid](*args, **blocks)


@contextmanager
def interpreting(monkeypatch):
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    monkeypatch.setattr(AsyncCompile, "triton", Kernel)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", empty)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "interpreter")
    # Padding is decided by timing kernels.
    with config.patch(force_disable_caches=True, shape_padding=False):
        yield
