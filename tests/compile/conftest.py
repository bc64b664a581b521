import pytest

from gradgrad._backend import backends
from gradgrad._record import recording


@pytest.fixture
def built(monkeypatch):
    """The graphs that get built from here on. Programs of earlier tests are forgotten."""
    graphs, build = [], backends.build

    def counting(graph, **options):
        graphs.append(graph)
        return build(graph, **options)

    recording.structure.cache_clear()
    monkeypatch.setattr(backends, "build", counting)
    return graphs
