"""Which back end gets a graph."""

from gradgrad._codegen.graph import Graph
from gradgrad._codegen.program import Program
from gradgrad._codegen.prune import prune
from gradgrad._codegen.replay import Replay


def build(graph: Graph, backend: str) -> Program:
    """`graph` as a program of `backend`: "auto", "native", "inductor" or "eager"."""
    graph = prune(graph)
    if backend == "eager":
        return Replay(graph)
    from gradgrad._codegen.native import native_or_replay

    return native_or_replay(graph)
