"""Packed functions: the registry, and the library that every process has."""
