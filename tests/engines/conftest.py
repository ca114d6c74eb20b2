import pytest

from tests.support.onnx_models import OPENVINO, ORT


@pytest.fixture(params=["onnxruntime", "openvino"])
def target(request):
    pytest.importorskip(request.param)
    return OPENVINO if request.param == "openvino" else ORT
