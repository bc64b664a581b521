"""A program whose launches are recorded once as a CUDA graph, and then replayed."""

import gc
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from gradgrad._backend.program import Program
from gradgrad._torch.lists import copies_of, copy_each

# A capture costs a few calls' time and keeps its memory, so sizes must first show that they recur.
_CALLS_BEFORE_CAPTURE = 2
_MOST_CAPTURES = 8
_MOST_COUNTED = 1024
# Each replay copies its inputs in and its results out. Past this, that outweighs any launches.
_MOST_BYTES = 256 << 20

_capturing = threading.Lock()


class Captured:
    """`program` must only launch kernels on `device`, the same ones for the same sizes."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device = program, device
        self._calls: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture] = {}
        self._refusals: dict[tuple[int, ...], str] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        # Inside the caller's own capture, our launches simply become part of theirs.
        if torch.cuda.is_current_stream_capturing():
            return self._program(inputs, sizes)
        stream = torch.cuda.current_stream(self._device)
        key = sizes, stream, _kernel_settings()
        is_plain = all(x.layout is torch.strided for x in inputs)
        with self._lock:
            if is_plain and (capture := self._captures.get(key)):
                return capture(inputs)
            # This also compiles, tunes and loads all that the capture will need on this thread.
            results = self._program(inputs, sizes)
            if len(self._calls) >= _MOST_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            if self._calls[key] == _CALLS_BEFORE_CAPTURE:
                self._capture(key, inputs, results, sizes, stream)
            return results

    def _capture(
        self,
        key: Hashable,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        sizes: tuple[int, ...],
        stream: torch.cuda.Stream,
    ) -> None:
        tensors = [*inputs, *results]
        if any(x.layout is not torch.strided for x in tensors):
            self._refusals[sizes] = "it takes or gives a sparse tensor"
        elif sum(x.nbytes for x in tensors) > _MOST_BYTES:
            self._refusals[sizes] = f"each replay would copy over {_MOST_BYTES >> 20} MB"
        elif len(self._captures) >= _MOST_CAPTURES:
            self._refusals[sizes] = f"{_MOST_CAPTURES} other sizes have one already"
        else:
            # Replays on one stream never overlap, and keep nothing, so they can share their memory.
            pool = next(
                (c.graph.pool() for c in self._captures.values() if c.stream == stream), None
            )
            try:
                self._captures[key] = _Capture(self._program, inputs, sizes, stream, pool)
            except torch.OutOfMemoryError:
                self._refusals[sizes] = "the device has no memory to spare for one"

    def explain(self, sizes: tuple[int, ...]) -> str:
        inner = indent(self._program.explain(sizes), "  ")
        if refusal := self._refusals.get(sizes):
            return f"no CUDA graph, as {refusal}:\n{inner}"
        return f"one CUDA graph, once these sizes have been seen twice:\n{inner}"


def _kernel_settings() -> Hashable:
    """The switches by which PyTorch picks kernels. A capture keeps those that it was made with."""
    return (
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


@cache
def _side_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """The default stream cannot capture. cuBLAS keeps a workspace for each stream, so reuse one."""
    return torch.cuda.Stream(stream.device)


class _Capture:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        sizes: tuple[int, ...],
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        self.graph, self.stream, side = torch.cuda.CUDAGraph(), stream, _side_stream(stream)
        with _capturing, torch.inference_mode(False), torch.no_grad():
            self._inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            side.wait_stream(stream)
            # Collecting an old graph would free its memory, which CUDA forbids during a capture.
            collecting = gc.isenabled()
            gc.disable()
            try:
                with torch.cuda.stream(side):
                    self.graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        self._results = [y.contiguous() for y in program(self._inputs, sizes)]
                    finally:
                        self.graph.capture_end()
            finally:
                stream.wait_stream(side)
                if collecting:
                    gc.enable()
        self._input_groups, self._result_groups = _by_dtype(inputs), _by_dtype(self._results)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for places in self._input_groups:
            copy_each([self._inputs[i] for i in places], [inputs[i] for i in places])
        self.graph.replay()
        # The next replay overwrites these.
        results = list(self._results)
        for places in self._result_groups:
            for i, copy in zip(places, copies_of([results[i] for i in places]), strict=True):
                results[i] = copy
        return results


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Tensors of one dtype can be copied by one launch."""
    places = defaultdict(list)
    for index, tensor in enumerate(tensors):
        places[tensor.dtype].append(index)
    return [*places.values()]
