"""Streams, and CUDA graphs with the traps of real ones.

A replay repeats the device's kernels on the same memory. It runs no Python and no work of the CPU,
keeps the values that CPU scalars had, and a capture refuses whatever would wait for the device.
"""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_FIRST_STREAM = 0x7E00_0000_0000


@dataclass(frozen=True)
class Stream:
    device: torch.device

    def wait_stream(self, other):
        assert other.device == self.device

    @property
    def cuda_stream(self):
        return _FIRST_STREAM + self.device.index

    @staticmethod
    def device_of(handle):
        return (handle or 0) - _FIRST_STREAM


class CUDAGraph(TorchDispatchMode):
    current = None  # The graph that is being captured.

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._launches = []
        self._states = [generator.get_state() for generator in torch.cuda.default_generators]
        CUDAGraph.current = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        CUDAGraph.current = None
        for generator, state in zip(torch.cuda.default_generators, self._states, strict=True):
            generator.set_state(state)

    def add_launch(self, run):
        """A kernel that went straight to the driver. As on a GPU, it runs only in a replay."""
        self._launches.append((run, (), {}, []))

    def pool(self):
        return None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        reads, results = _tensors((args, kwargs)), _tensors(result)
        if not any(x.is_cuda for x in reads + results):
            return result
        counts = op is aten.nonzero.default or (
            op is aten.index.Tensor and any(x.dtype is torch.bool for x in reads[1:])
        )
        crosses = any(x.is_cpu for x in results) or any(x.is_cpu and x.dim() for x in reads)
        if counts or crosses or op is aten._local_scalar_dense.default:
            raise RuntimeError(f"CUDA error: {op} is not permitted when stream is capturing")
        if not op.is_view:
            given = tree_map_only(
                torch.Tensor, lambda x: x.clone() if x.is_cpu else x, (args, kwargs)
            )
            self._launches.append((op, *given, results))
        return result

    def replay(self):
        for op, args, kwargs, results in self._launches:
            for old, new in zip(results, _tensors(op(*args, **(kwargs or {}))), strict=True):
                if not old._is_zerotensor() and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
