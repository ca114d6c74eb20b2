"""Targets: what a device is and how to run on it, as in TVM."""
