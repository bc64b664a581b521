import pytest

from gradgrad._autodiff import registry as tables


@pytest.fixture
def registry():
    """Forget what the test registers."""
    saved = [
        (table, table.copy())
        for table in (tables.TWINS, tables.ALWAYS, tables.FORWARD_ONLY, tables.BY_ATEN_NAME)
    ]
    yield
    for table, contents in saved:
        table.clear()
        table.update(contents)
    tables.twin_of()(print)  # A new version, so that no trace of the registered twin is kept.
