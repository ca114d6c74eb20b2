"""Published models, exported from the examples that their own manuals use."""

import importlib.util
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

import farcall
from tests.support.hub import require_hub

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

pytestmark = [pytest.mark.slow, pytest.mark.hub]

AXES = {0: "batch", 1: "length"}


def pretrained(kind, name):
    require_hub(name)
    return kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), 1e-4, 1e-4, strict=True)


def test_an_encoder_from_a_tokenizers_result():
    model, tokenizer = pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    example = tokenizer(["An example", "and a longer one"], padding=True, return_tensors="pt")
    assert list(example) == ["input_ids", "token_type_ids", "attention_mask"]
    exe = farcall.from_torch(model, example, dict.fromkeys(example, AXES))
    assert str(exe.signatures["main"]) == (
        "(input_ids: int64[batch, length], attention_mask: int64[batch, length], "
        "token_type_ids: int64[batch, length]) -> "
        "(last_hidden_state: float32[batch, length, 384], pooler_output: float32[batch, 384])"
    )
    texts = ["Is it far?", "No", "Who calls?"], ["It is near", "Yes", "A client, from elsewhere"]
    tokens = tokenizer(*texts, padding=True, return_tensors="pt")
    expected = model(**tokens)
    in_order = tokens.input_ids, tokens.attention_mask, tokens.token_type_ids
    for hidden, pooled in exe(**tokens), exe(*in_order):
        assert_close(hidden, expected.last_hidden_state)
        assert_close(pooled, expected.pooler_output)


def test_a_decoder_that_returns_its_cache():
    model, tokenizer = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    example = tokenizer("An example of some length", return_tensors="pt")
    exe = farcall.from_torch(model, example, {name: {1: "length"} for name in example})
    tokens = tokenizer("The server is", return_tensors="pt")
    names = [spec.name for spec in exe.signatures["main"].outputs]
    found, expected = dict(zip(names, exe(**tokens), strict=True)), model(**tokens)
    assert_close(found["logits"], expected.logits)
    _, (field, cache) = expected.items()
    assert_close(found[f"{field}.5.1"], cache.layers[5].values)


def test_an_encoder_that_pytorch_exports_only_without_gradients():
    model, tokenizer = pretrained(transformers.T5EncoderModel, "google-t5/t5-small")
    example = tokenizer(["An example", "and a longer one"], padding=True, return_tensors="pt")
    exe = farcall.from_torch(model, example, dict.fromkeys(example, AXES))
    tokens = tokenizer("The server is far from here", return_tensors="pt")
    assert_close(exe(**tokens), model(**tokens).last_hidden_state)


@pytest.fixture
def timm():
    with pytest.MonkeyPatch.context() as patch:
        # Its models use nothing of torchvision, whose wheels do not load beside a CPU-only torch.
        if not importlib.util.find_spec("torchvision"):
            parts = ["", ".datasets", ".ops.misc", ".transforms", ".transforms.functional"]
            for part in [*parts, ".models.feature_extraction"]:
                patch.setitem(sys.modules, f"torchvision{part}", MagicMock())
        return pytest.importorskip("timm")


def test_a_timm_classifier(timm):
    require_hub("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    exe = farcall.from_torch(model, torch.zeros(2, 3, 64, 64), ({0: "batch"},))
    assert model.training
    x = torch.randn(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert_close(exe(x=x), model.eval()(x))
