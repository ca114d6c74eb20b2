"""ONNX Runtime as an engine. Each execution provider is one subclass of `OrtKernel`."""

import os

# ONNX Runtime reads this once, as it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
