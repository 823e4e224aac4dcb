import pytest

import moorage


@pytest.fixture(scope="package")
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl"]) as shared:
        yield shared
