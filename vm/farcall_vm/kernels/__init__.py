"""Packed functions: the registry and the built-in library."""
