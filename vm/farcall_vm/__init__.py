"""The tensor virtual machine: values, bytecode, file formats, devices, kernels and engines."""

import os

__version__ = "0.1.0"

# Both engines report usage by default, and read these once, when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

from farcall_vm import behaviour as behaviour
