from tests.compile.conftest import built  # noqa: F401
