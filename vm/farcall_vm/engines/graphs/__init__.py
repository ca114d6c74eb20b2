"""ONNX graphs as compiled kernels, whichever engine runs them."""
