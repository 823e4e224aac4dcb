import pytest

import moorage


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime
