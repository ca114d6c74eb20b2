import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.support.onnx_models import parse, run


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("float8e5m2", ml_dtypes.float8_e5m2),
        ("int4", ml_dtypes.int4),
    ],
)
@pytest.mark.parametrize("values", [[], [1, -2, 7], [[1, 0, -4], [3, 2, -1]]])
def test_types_that_numpy_lacks_go_in_and_come_out(name, dtype, values):
    floats = np.array(values, "f").T
    narrow, rank = floats.astype(dtype), ", ".join("?" * floats.ndim)
    code = getattr(TensorProto, name.upper())
    widen = parse(
        f"g ({name}[{rank}] x) => (float[{rank}] y) {{ y = Cast <to = 1> (x) }}", '"" : 25'
    )
    shrink = parse(
        f"g (float[{rank}] x) => ({name}[{rank}] y) {{ y = Cast <to = {code}> (x) }}", '"" : 25'
    )
    np.testing.assert_array_equal(run(widen, narrow), floats, strict=True)
    np.testing.assert_array_equal(run(shrink, floats), narrow, strict=True)
