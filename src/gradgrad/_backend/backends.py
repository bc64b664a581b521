"""Which back end gets a graph."""

from gradgrad._backend.program import Program
from gradgrad._backend.prune import prune
from gradgrad._ir.dump import dump
from gradgrad._ir.graph import Graph
from gradgrad._ir.printer import graph_text


def build(graph: Graph, backend: str, cuda_graphs: bool = False) -> Program:
    """`graph` as a program of `backend`: "auto", "native" or "inductor"."""
    graph = prune(graph)
    dump("graph", graph_text, graph)
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.results if value)]
    devices = {value.device.type for value in values}
    # Each takes a while to import, and most programs use just one.
    if backend == "native" and "cuda" in devices:
        from gradgrad._backend.gpu.native import gpu_program

        return gpu_program(graph, cuda_graphs)
    # On CUDA, "auto" stays with Inductor until the native kernels have been measured against it.
    if backend == "native" or (backend == "auto" and devices <= {"cpu"}):
        from gradgrad._backend.cpu.native import native_program

        return native_program(graph)
    from gradgrad._backend.inductor import inductor_program

    return inductor_program(graph, cuda_graphs)
