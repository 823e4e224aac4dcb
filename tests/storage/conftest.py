import pytest

import moorage
from tests.runtime.conftest import host  # noqa: F401


@pytest.fixture
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.moorage"
