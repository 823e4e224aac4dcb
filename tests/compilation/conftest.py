from tests.runtime.conftest import host, runtime  # noqa: F401
