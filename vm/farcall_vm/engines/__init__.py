"""Engines prepare and run compiled kernels. Each is imported only when used."""
