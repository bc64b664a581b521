"""The most float32 arithmetic that the cores can do: `python -m benchmarks.harness.peak`."""

import ctypes
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.harness.timing import turns
from gradgrad._backend.codegen.code import POINTER, Emitter, Type
from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.cpu.processor import host


@dataclass(frozen=True)
class _Chains:
    """Multiply-adds on registers alone, in enough separate chains to hide their latency."""

    count: int
    turns: int = 400_000

    def module(self, name, processor):
        code, vector = Emitter(), Type("float", processor.lanes(4))
        with code.function(name, POINTER) as (memory,):
            places = [memory.at(i * processor.vector_bytes) for i in range(self.count + 1)]
            factor, *starts = (place.load(vector) for place in places)
            sums = code.loop(self.turns, lambda _, *xs: [factor.fma(factor, x) for x in xs], starts)
            for place, total in zip(places[1:], sums, strict=True):
                place.store(total)
        return code


def peak_rate():
    """Flops a second with every thread doing fused multiply-adds."""
    processor, threads = host(), torch.get_num_threads()
    kernel = _Chains(processor.registers * 3 // 4)
    code = jit.load([kernel], processor)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code[kernel])

    def rate(_):
        memory = np.ones((kernel.count + 1, processor.lanes(4)), np.float32)
        # Short runs escape the scheduler. The quickest tenth still ran beside the other threads.
        (times,) = turns([partial(run, memory.ctypes.data)], least=500)
        return 2 * kernel.turns * memory[1:].size / statistics.quantiles(times, n=10)[0]

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(rate, range(threads)))


if __name__ == "__main__":
    print(f"{peak_rate() / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads")
