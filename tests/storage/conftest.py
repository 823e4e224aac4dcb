import pytest

from tests.runtime.conftest import host, runtime  # noqa: F401


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.moorage"
