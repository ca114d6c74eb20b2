"""Runs inside Triton's Python backend: the model.onnx beside this file, on ONNX Runtime."""

import json
import os
import sys

# The backend ignores PYTHONPATH.
sys.path.insert(0, os.environ.get("TRITON_PACKAGES", ""))

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(config["parameters"]["threads"]["string_value"])
        path = os.path.join(os.path.dirname(__file__), "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = [each["name"] for each in config["input"]]
        self.output = config["output"][0]["name"]

    def execute(self, requests):
        """Triton forms the batch, and leaves joining it to the model."""
        parts = {
            name: [backend.get_input_tensor_by_name(each, name).as_numpy() for each in requests]
            for name in self.inputs
        }
        if len(requests) == 1:
            results = self.session.run(None, {name: one for name, (one,) in parts.items()})
        else:
            feed = {name: np.concatenate(arrays) for name, arrays in parts.items()}
            ends = np.cumsum([len(array) for array in parts[self.inputs[0]]])
            results = np.split(self.session.run(None, feed)[0], ends[:-1])
        return [backend.InferenceResponse([backend.Tensor(self.output, y)]) for y in results]
