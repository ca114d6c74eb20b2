import numpy as np
import onnxruntime
import pytest

from tests.support.hub import hub_file


@pytest.mark.hub
@pytest.mark.slow
def test_padded_batches_of_a_transformer_equal_onnx_runtimes_single_calls(server, name):
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    peer, random = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    pad = {each.name: (1, 0) for each in peer.get_inputs()}
    with server.connect() as session:
        session.publish(name, path, max_batch=4, max_delay=60, pad=pad)
        for lengths in ((5, 16, 9, 12), (33, 40, 47, 35)):
            tokens = [random.integers(1000, 30000, (1, length)) for length in lengths]
            feeds = [
                {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
                for ids in tokens
            ]
            futures = [session.model(name).submit(**feed) for feed in feeds]
            for feed, future in zip(feeds, futures, strict=True):
                (wanted,) = peer.run(None, feed)
                np.testing.assert_allclose(future.result(50), wanted, 0, 1e-5, strict=True)
        assert not any(model.error for model in session.models())
        session.remove_model(name)
