"""Two mock CUDA devices: `pytest --device mock`. docs/gpu.md says what they can show.

`install` cannot be undone, and must come before the first backward pass of the process.
"""

import os
import shutil
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import torch

from tests.devices.mock import driver, graphs, kernels
from tests.devices.mock.libraries import backend

POSSIBLE = sys.platform == "linux" and torch.version.cuda is None and bool(shutil.which("g++"))
NEEDS = "the mock device needs Linux, g++ and a PyTorch built without CUDA"

_PROPERTIES = SimpleNamespace(
    name="mock",
    gcnArchName="mock",
    major=8,
    minor=0,
    total_memory=16 << 30,
    multi_processor_count=80,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)


def is_installed():
    return torch.cuda.CUDAGraph is graphs.CUDAGraph


def _select(index):
    before = backend().selected_device()
    if index >= 0:
        backend().select_device(index)
    return before


def _stream(device=None):
    index = None if device is None else torch.device(device).index
    return graphs.Stream(torch.device("cuda", _select(-1) if index is None else index))


def _storage(cls, *args, device=None, **options):
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **options, device=device or "cpu")


@cache
def install():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
    backend().install()
    torch._C._cuda_getDevice = lambda: _select(-1)
    torch._C._cuda_setDevice = _select
    torch.cuda.random.device_count = lambda: 2
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=_select,
        _maybe_exchange_device=lambda index: _select(index),
        _get_device_properties=lambda index: _PROPERTIES,
        default_generators=(torch.Generator("cuda:0"), torch.Generator("cuda:1")),
        is_available=lambda: True,
        device_count=lambda: 2,
        is_bf16_supported=lambda including_emulation=True: True,
        synchronize=lambda device=None: None,
        current_stream=_stream,
        Stream=graphs.Stream,
        stream=lambda stream: nullcontext(),
        CUDAGraph=graphs.CUDAGraph,
        is_current_stream_capturing=lambda: graphs.CUDAGraph.current is not None,
    )
    torch.UntypedStorage.__new__ = staticmethod(_storage)
    # `flatten_parameters` goes as far as cuDNN's own call, and so reads the weights' addresses.
    torch.backends.cudnn.m.is_acceptable = lambda tensor: tensor.is_cuda
    torch._use_cudnn_rnn_flatten_weight = lambda: False
    driver.install()
    return kernels.register()


@contextmanager
def without_float64():
    """As on Apple's GPUs, making a float64 tensor raises `TypeError`."""
    backend().allow_float64(0)
    try:
        yield
    finally:
        backend().allow_float64(1)
