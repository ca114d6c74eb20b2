import re
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer

from examples import embed
from tests.support.hub import hub_file, require_hub
from tests.support.onnx_models import in_process

pytestmark = pytest.mark.hub


@pytest.mark.slow
def test_the_demo_prints_the_closest_pair_and_the_time():
    require_hub(embed.MODEL, "onnx/model.onnx")
    done = subprocess.run([sys.executable, embed.__file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"5 sentences over tcp in [\d.]+ ms", done.stdout)
    assert [line.strip() for line in done.stdout.splitlines()[-2:]] == embed.SENTENCES[1::2]


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["grpc"], indirect=True)
def test_a_padded_batch_gives_each_sentence_its_own_mean(remote):
    peer = in_process(hub_file(embed.MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(str(hub_file(embed.MODEL, "tokenizer.json")))
    tokenizer.no_padding()
    remote.publish("embed-text", embed.build(), max_batch=8)
    model = remote.model("embed-text")
    calls = [model.submit(texts) for texts in (embed.SENTENCES[:2], embed.SENTENCES[2:])]
    vectors = np.concatenate([call.result() for call in calls])
    assert [each.error for each in remote.models() if each.name == "embed-text"] == [None]
    remote.remove_model("embed-text")
    for sentence, vector in zip(embed.SENTENCES, vectors, strict=True):
        ids = np.array([tokenizer.encode(sentence).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        mean = peer.run(None, feed)[0][0].mean(0)
        np.testing.assert_allclose(vector, mean / np.sqrt(mean @ mean), atol=1e-5, strict=True)
