import sys

import numpy as np
import pytest

from tests.support.hub import hub_file, require_hub
from tests.support.onnx_models import in_process

pytestmark = pytest.mark.hub

SHAPES = [(1, 1), (1, 128), (3, 17), (4, 64), (1, 300)]


def tokens(batch, length):
    random = np.random.default_rng([batch, length])
    mask = np.arange(length) < random.integers(length // 2 + 1, length + 1, (batch, 1))
    ids = random.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype("i8"), "token_type_ids": 0 * ids}


def assert_equals_onnx_runtime(session, target, tolerance):
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    peer = in_process(path)
    for _ in range(2):  # A server's second load comes from its cache of prepared kernels.
        vm = session.load(path, target)
        for shape in SHAPES:
            (expected,) = peer.run(None, tokens(*shape))
            np.testing.assert_allclose(vm(**tokens(*shape)), expected, 0, tolerance, strict=True)


@pytest.mark.slow
def test_minilm_equals_onnx_runtime(remote):
    assert_equals_onnx_runtime(remote, "llvm", 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["grpc"], indirect=True)
def test_minilm_on_openvino_is_close_to_onnx_runtime(remote):
    pytest.importorskip("openvino")
    assert_equals_onnx_runtime(remote, "llvm -libs=openvino", 1e-4)


@pytest.mark.slow
def test_the_resnet_example_equals_pytorch(tmp_path, monkeypatch, capsys):
    for module in ("torch", "onnxscript", "transformers", "PIL"):
        pytest.importorskip(module)
    from examples import classify

    require_hub(classify.MODEL)
    noise = np.random.default_rng(0).integers(0, 256, (300, 200, 4), np.uint8)
    pictures = [classify.draw_chequers(), *map(classify.Image.fromarray, (noise, noise[..., 0]))]
    paths = [str(tmp_path / f"{number}.png") for number in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    monkeypatch.setattr(sys, "argv", ["classify.py", *paths])
    classify.main()
    *lines, difference = capsys.readouterr().out.splitlines()

    model = classify.AutoModelForImageClassification.from_pretrained(classify.MODEL)
    classes = model(classify.to_pixels(pictures)).logits.argmax(1).tolist()
    for line, path, best in zip(lines, paths, classes, strict=True):
        assert line.startswith(f"{path}: {model.config.id2label[best]} (")
    assert float(difference.split()[-1]) < 1e-3
