from gradgrad._codegen import backends
from gradgrad._codegen.graph import Graph
from gradgrad._codegen.program import Program


def build(graph: Graph, backend: str, cuda_graphs: bool) -> Program:
    return backends.build(graph, backend)
