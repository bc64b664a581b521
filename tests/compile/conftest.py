import pytest

from gradgrad._backend import backends
from gradgrad._backend.replay import Replay


@pytest.fixture
def replayed(monkeypatch):
    """Skip code generation, where it is not what is tested. Gives the graphs that were built."""
    graphs = []

    def build(graph, **options):
        graphs.append(graph)
        return Replay(graph)

    monkeypatch.setattr(backends, "build", build)
    return graphs
