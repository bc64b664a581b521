"""Which back end gets a graph."""

from gradgrad._codegen.graph import Graph
from gradgrad._codegen.program import Program
from gradgrad._codegen.replay import Replay


def build(graph: Graph, backend: str) -> Program:
    """`graph` as a program of `backend`: "auto", "native", "inductor" or "eager"."""
    return Replay(graph)
