"""A program whose launches are recorded once as a CUDA graph, and then replayed."""

import gc
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from textwrap import indent

import torch
from torch import Tensor

from gradgrad._backend.pieces import Pieces
from gradgrad._backend.placement import devices_of, obstacle
from gradgrad._backend.program import Headed, Program
from gradgrad._ir.graph import Graph
from gradgrad._torch.lists import copies_of, copy_each

# A capture costs a few calls' time and keeps its memory, so sizes must first show that they recur.
_CALLS_BEFORE_CAPTURE = 2
_MOST_CAPTURES = 8
_MOST_COUNTED = 1024
# Each replay copies its inputs in and its results out. Past this, that outweighs any launches.
_MOST_BYTES = 256 << 20

_capturing = threading.Lock()


def in_cuda_graphs(graph: Graph, build: Callable[[Graph], Program]) -> Program:
    """Cuts `graph` round the nodes that no capture can hold. `build` compiles each piece."""

    def captured(piece: Graph, place: torch.device | str) -> Program:
        program = build(piece)
        if isinstance(place, str):
            return Headed(f"no CUDA graph, as {place}", program)
        # A capture that launches nothing is refused, and a view would come out of it as a copy.
        if all(getattr(node.op, "is_view", False) for node in piece.nodes):
            return program
        return Captured(program, place)

    return Pieces(graph, lambda node: obstacle(node) or devices_of(node).pop(), captured)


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
            if len(self._calls) >= _MOST_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            if self._calls[key] != _CALLS_BEFORE_CAPTURE:
                return self._program(inputs, sizes)
            # This also compiles, tunes and loads all that the capture will need on this thread.
            results = self._program(inputs, sizes)
            refusal = self._refusal([*inputs, *results])
            if refusal is None:
                try:
                    self._captures[key] = _Capture(self._program, inputs, sizes, _lane(stream))
                except torch.OutOfMemoryError:
                    refusal = "the device has no memory to spare for one"
            if refusal is not None:
                self._refusals[sizes] = refusal
            return results

    def _refusal(self, tensors: Sequence[Tensor]) -> str | None:
        if any(x.layout is not torch.strided for x in tensors):
            return "it takes or gives a sparse tensor"
        if sum(x.nbytes for x in tensors) > _MOST_BYTES:
            return f"each replay would copy over {_MOST_BYTES >> 20} MB"
        if len(self._captures) >= _MOST_CAPTURES:
            return f"{_MOST_CAPTURES} other sizes have one already"
        return None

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


class _Lane:
    """The graphs that replay on one stream. They take turns, and so share one pool of memory.

    They must: cuBLAS gives all that one side stream captures the same workspace, from the pool of
    the first, and PyTorch may free that at any time. The pool lasts as long as any of its graphs.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = self.side = stream
        self.turn = threading.Lock()
        self.captures: weakref.WeakSet[_Capture] = weakref.WeakSet()


_lane = cache(_Lane)


class _Capture:
    def __init__(
        self, program: Program, inputs: Sequence[Tensor], sizes: tuple[int, ...], lane: _Lane
    ) -> None:
        self.graph, self._turn = torch.cuda.CUDAGraph(), lane.turn
        with _capturing, torch.inference_mode(False), torch.no_grad():
            if (other := next(iter(lane.captures), None)) is None:
                # The default stream cannot capture, and a new pool needs a new workspace.
                lane.side = torch.cuda.Stream(lane.stream.device)
            stream, side, pool = lane.stream, lane.side, other.graph.pool() if other else None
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
            lane.captures.add(self)
        self._input_groups, self._result_groups = _by_dtype(inputs), _by_dtype(self._results)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for places in self._input_groups:
            copy_each([self._inputs[i] for i in places], [inputs[i] for i in places])
        results = list(self._results)
        with self._turn:
            self.graph.replay()
            # The next replay of any graph in the lane may overwrite these.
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
