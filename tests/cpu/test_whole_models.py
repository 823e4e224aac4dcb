import pytest

from tests.support import shared_file


@pytest.mark.parametrize("name", ["mnist", "ultraface"])
def test_a_public_model_agrees_with_onnxruntime(agrees, name):
    agrees(shared_file(f"models/{name}.onnx"), "Product", tolerance=1e-4)
