"""Benchmarks. Each module compares farcall with a peer in one run; see docs/performance.md."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# TVM would otherwise spend seconds importing PyTorch.
os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
