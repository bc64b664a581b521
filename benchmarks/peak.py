"""The most float32 arithmetic that the cores can do: `python -m benchmarks.peak`."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.cpu.machine.code import POINTER, Code, Type
from gradgrad._backend.target import host

_TURNS = 2_000_000


@dataclass(frozen=True)
class _Chains:
    """Multiply-adds on registers alone, in enough separate chains to hide their latency."""

    count: int

    def module(self, name, target):
        code, vector = Code(target), Type("float", target.lanes(4))
        with code.function(name, POINTER) as (memory,):
            places = [memory.at(i * target.vector_bytes) for i in range(self.count + 1)]
            factor, *starts = (place.load(vector) for place in places)
            sums = code.loop(_TURNS, lambda _, *xs: [factor.fma(factor, x) for x in xs], starts)
            for place, total in zip(places[1:], sums, strict=True):
                place.store(total)
        return code


def peak_rate():
    """Flops a second with every thread doing fused multiply-adds, at the best of many tries."""
    target, threads = host(), torch.get_num_threads()
    kernel = _Chains(target.registers * 3 // 4)
    code = jit.load([kernel], target)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code[kernel])
    arrays = [np.ones((kernel.count + 1, target.lanes(4)), np.float32) for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(60):
            start = time.perf_counter()
            list(pool.map(run, [array.ctypes.data for array in arrays]))
            times.append(time.perf_counter() - start)
    return 2 * threads * _TURNS * kernel.count * target.lanes(4) / min(times)


if __name__ == "__main__":
    print(f"{peak_rate() / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads")
