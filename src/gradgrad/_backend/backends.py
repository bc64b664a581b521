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
    on_cpu = all(value.device.type == "cpu" for value in values)
    # Each takes a while to import, and most programs use just one.
    if backend == "native" or (backend == "auto" and on_cpu):
        from gradgrad._backend.cpu.native import native_program

        return native_program(graph)
    from gradgrad._backend.inductor import inductor_program

    return inductor_program(graph, cuda_graphs)
