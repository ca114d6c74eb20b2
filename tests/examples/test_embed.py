import re
import subprocess
import sys

import numpy as np
import pytest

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
    vectors = remote.load(embed.build())(*embed.tokenize(embed.SENTENCES))
    for sentence, vector in zip(embed.SENTENCES, vectors, strict=True):
        ids, mask = embed.tokenize([sentence])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        mean = peer.run(None, feed)[0][0].mean(0)
        np.testing.assert_allclose(vector, mean / np.sqrt(mean @ mean), atol=1e-5, strict=True)
