import pytest

import moorage
from tests.cl.devices import cl_runtime


def _runner(runtime, backend):
    def run(model, feeds, **options):
        """The outputs as a list, or the only one."""
        with runtime.load(model, backends=[backend], **options) as network:
            outputs = list(network.run(feeds).values())
        return outputs[0] if len(outputs) == 1 else outputs

    return run


@pytest.fixture(scope="module", params=["cpu", "cl", pytest.param("gpu", marks=pytest.mark.full)])
def run(request):
    """Runs a model on one backend alone. "gpu" is `cl` with the kernels that a GPU would get."""
    if request.param == "cpu":
        with moorage.Runtime(plugins=["cpu"]) as runtime:
            yield _runner(runtime, "cpu")
    else:
        with cl_runtime("gpu" if request.param == "gpu" else "itself") as runtime:
            yield _runner(runtime, "cl")
